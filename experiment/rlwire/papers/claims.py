"""A paper's claims, each with the measurement that tests it."""

from collections.abc import Sequence
from typing import NamedTuple

_VERDICTS = {True: "yes", False: "no", None: "undecided"}


class Claim(NamedTuple):
    """One claim of a paper.

    Attributes:
        statement: What the paper claims.
        measurement: The measured values that test it.
        holds: Whether they support it, or None if they are inconclusive.
    """

    statement: str
    measurement: str
    holds: bool | None


def format_claims(claims: Sequence[Claim]) -> str:
    """Return a Markdown table of `claims`, which is also readable in a terminal."""
    rows = [(claim.statement, claim.measurement, _VERDICTS[claim.holds]) for claim in claims]
    return format_markdown_table(["Claim", "Measured", "Holds"], rows) + "\n"


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a table without padding, because its rows can be wider than a terminal."""
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, separator, *rows])
