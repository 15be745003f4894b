"""`rlwire reproduce ibp`: Figures 1 to 3 of Sun, Gomez, Ring and Schmidhuber (2011)."""

import math
from pathlib import Path

import numpy as np

from rlwire.glue.arrays import Floats
from rlwire.papers import ibp_claims, ibp_figures
from rlwire.papers.claims import Claim, format_markdown_table
from rlwire.papers.ibp_runs import EtaCurves, run_batch, run_online

RUN_COUNT = 100
QUICK_RUN_COUNT = 5


def reproduce_paper(output_directory: Path, quick: bool) -> list[Claim]:
    """Run the experiments, and return the paper's claims with their measurements.

    Args:
        output_directory: Receives the figures, eta.md and the online experiments' results.
        quick: Use 5 runs of each setting instead of 100.
    """
    run_count = QUICK_RUN_COUNT if quick else RUN_COUNT
    ibp_figures.draw_two_states(output_directory / "ibp-1-two-states.png")
    online = run_online(output_directory, run_count)
    ibp_figures.draw_online(output_directory / "ibp-3-online.png", online.curves)
    batch_curves = run_batch(run_count)
    ibp_figures.draw_batch(output_directory / "ibp-2-batch.png", batch_curves)

    paragraphs = [
        f"η over {run_count} runs: mean ± standard error / median.",
        "Batch, after 10 refined features:",
        _format_eta_table(batch_curves, 10),
        "Batch, after all N:",
        _format_eta_table(batch_curves, -1),
        "Online, at the last step:",
        _format_eta_table(online.curves, -1),
    ]
    (output_directory / "eta.md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
    return [
        *ibp_claims.evaluate_two_state_claims(),
        *ibp_claims.evaluate_batch_claims(batch_curves),
        *ibp_claims.evaluate_online_claims(online),
    ]


def _format_eta_table(curves: EtaCurves, point_index: int) -> str:
    """Return a Markdown table of η at one point of the curves, for each setting and method."""
    methods = list(next(iter(curves.values())))
    rows = [
        [*setting, *(_format_eta_cell(etas[method][:, point_index]) for method in methods)]
        for setting, etas in curves.items()
    ]
    return format_markdown_table(["M", "γ", *methods], rows)


def _format_eta_cell(etas: Floats) -> str:
    standard_error = etas.std(ddof=1) / math.sqrt(len(etas))
    spec = ".4f" if etas.mean() < 0.05 else ".2f"
    return f"{etas.mean():{spec}} ± {standard_error:{spec}} / {np.median(etas):{spec}}"
