"""`rlwire reproduce fourier`: Figures 2 to 6 of Konidaris, Osentoski and Thomas (2011)."""

from pathlib import Path

from rlwire.papers import fourier_figures as figures
from rlwire.papers.claims import Claim
from rlwire.papers.fourier_claims import evaluate_claims, format_episode_length_table
from rlwire.papers.fourier_runs import RoomValues, run_studies


def reproduce_paper(output_directory: Path, quick: bool) -> list[Claim]:
    """Run the experiments, and return the paper's claims with their measurements.

    Args:
        output_directory: Receives the figures, steps.md, and each task's study file and results.
        quick: Use 5 runs of each learner instead of 100.
    """
    studies = run_studies(output_directory, quick)
    room_values = RoomValues(studies["room"])
    figures.draw_univariate_features(output_directory / "figure-2.png")
    figures.draw_bivariate_features(output_directory / "figure-3.png")
    figures.draw_learning_curves(output_directory / "figure-4.png", studies["acrobot"])
    figures.draw_room(output_directory / "figure-5.png", studies["room"], room_values)
    figures.draw_learning_curves(output_directory / "figure-6.png", studies["mountain-car"])
    table = format_episode_length_table(studies)
    (output_directory / "steps.md").write_text(table, encoding="utf-8")
    return evaluate_claims(studies, room_values)
