"""`rlwire reproduce`."""

import importlib
from pathlib import Path
from typing import Annotated

import typer

from rlwire.cli.flags import flag
from rlwire.glue.errors import OptionError, format_suggestion

_PAPERS = ("fourier", "ibp")


def reproduce(
    paper: Annotated[str, typer.Argument(metavar="|".join(_PAPERS), show_default=False)],
    out: Annotated[Path, flag(metavar="DIR", help="A new directory for the output files.")],
    quick: Annotated[bool, flag("--quick", help="Use 5 runs instead of 100.")] = False,
) -> None:
    """Reproduce a paper's figures, and test its claims."""
    if paper not in _PAPERS:
        raise OptionError(
            f"there is no paper named {paper!r:.80}. {format_suggestion(paper, _PAPERS)}"
        )
    from rlwire.experiment.storage.directories import require_unused_directory
    from rlwire.papers.claims import format_claims

    require_unused_directory(out)
    out.mkdir(parents=True, exist_ok=True)
    module = importlib.import_module(f"rlwire.papers.{paper}")
    table = format_claims(module.reproduce_paper(out, quick))
    (out / "claims.md").write_text(table, encoding="utf-8")
    print(f"{table}\nfigures in {out}")
