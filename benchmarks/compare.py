"""Times rlwire and its peers in succession, and prints the ratios as a Markdown table.

usage: compare.py [GROUP[:PATTERN]...]

GROUP is the name of a GROUP_cases.py file, and PATTERN selects its cases by title. The group
`headline` has the main cases of `sarsa` and `python`.
"""

import importlib
import re
import sys
from collections.abc import Iterator

from timing import BENCHMARKS_DIRECTORY, Case

HEADLINE_GROUPS = "sarsa", "python"


def format_number(number: float) -> str:
    """Return `number` with three significant digits."""
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def measure_case(case: Case) -> str:
    """Measure `case` and its peers, and return its row of the table."""
    rate = case.measure_rate()
    peer_rates = {name: measure_rate() for name, measure_rate in case.peers.items()}
    ratios = [
        f"{format_number(rate / peer_rate)}x {name} ({format_number(peer_rate)})"
        for name, peer_rate in peer_rates.items()
    ]
    verdict = ""
    if case.target:
        is_met = rate >= case.target * next(iter(peer_rates.values()))
        verdict = f"{format_number(case.target)}x, {'met' if is_met else '**missed**'}"
    return f"| {case.title} | {format_number(rate)} | {'; '.join(ratios)} | {verdict} |"


def generate_cases(group: str) -> Iterator[Case]:
    """Yield the cases of `group`."""
    if group == "headline":
        for name in HEADLINE_GROUPS:
            yield from (case for case in generate_cases(name) if case.is_headline)
    else:
        yield from importlib.import_module(f"{group}_cases").generate_cases()


def main(selectors: list[str]) -> None:
    """Print the cases that `selectors` match, or all cases if there are none."""
    paths = BENCHMARKS_DIRECTORY.glob("*_cases.py")
    all_groups = sorted(path.stem.removesuffix("_cases") for path in paths)
    print("| Case | Steps/s | Against | Target |\n| --- | --- | --- | --- |")
    for selector in selectors or all_groups:
        group, _, pattern = selector.partition(":")
        for case in generate_cases(group):
            if re.search(pattern, case.title):
                print(measure_case(case), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
