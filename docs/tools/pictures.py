"""Regenerates the manual's frames, learning curves and screenshot: `make pictures`.

The screenshot needs `chromium` on the path. `rlwire reproduce` draws the papers' figures, and
the SVG diagrams are edited as text.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.experiment import Stepper, report, run, run_study

OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "pictures"
# The number of steps that `sarsa` takes before the frame, so that it shows the task under way.
FRAME_STEPS = {"acrobot": 90, "mountain-car": 60, "room": 60}
COMPARISON_STUDY = {
    "runs": 30,
    "episodes": 20,
    "agents": {
        "Fourier": {"use": "sarsa", "options": {"basis": "fourier"}},
        "RBF": {"use": "sarsa", "options": {"basis": "rbf"}},
        "Tiles": {"use": "sarsa", "options": {"basis": "tiles"}},
    },
    "environments": {"mountain-car": {}},
}


def save_image(image: Image.Image, name: str) -> None:
    """Write `image` as a PNG file with a palette, which is about a third of the size."""
    palette_image = image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1)
    palette_image.save(OUTPUT_DIRECTORY / f"{name}.png", optimize=True)


def save_frames() -> None:
    for name, step_count in FRAME_STEPS.items():
        with Stepper("sarsa", name) as stepper:
            stepper.start()
            for _ in range(step_count):
                stepper.step()
            save_image(Image.fromarray(stepper.frame()), name)


def save_chain_graph(work_directory: Path) -> None:
    """Draw the model of a small `random-chain`, which has no `frame`."""
    options = {"states": "6", "branching": "2", "chain_seed": "45"}  # It has no self-loop.
    with BuiltinEnvironmentFactory("random-chain").open(options, [0], [0]) as environment:
        model = environment.model(0)
    angles = np.linspace(0, 2 * np.pi, model.states, endpoint=False)
    positions = np.column_stack([np.cos(angles), np.sin(angles)])
    figure = Figure(figsize=(3.4, 3.4))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-1.4, 1.4), ylim=(-1.5, 1.3))
    axes.set_axis_off()
    for state, position in enumerate(positions):
        circle = {"boxstyle": "circle,pad=0.5", "facecolor": "white"}
        axes.text(*position, str(state), ha="center", va="center", bbox=circle)
        for index in range(model.offsets[state], model.offsets[state + 1]):
            arrow = {
                "arrowstyle": "-|>",
                "color": "tab:blue",
                "connectionstyle": "arc3,rad=0.15",
                "linewidth": 0.5 + 2.5 * model.probabilities[index],
                "shrinkA": 12,
                "shrinkB": 12,
            }
            axes.annotate("", positions[model.successors[index]], position, arrowprops=arrow)
    caption = "states=6, branching=2\nA thicker arrow is more probable."
    axes.text(0, -1.42, caption, ha="center", fontsize=9)
    figure.savefig(work_directory / "chain.png")
    save_image(Image.open(work_directory / "chain.png"), "random-chain")


def save_tutorial_curve(work_directory: Path) -> None:
    results = run("sarsa", "mountain-car", runs=30, episodes=20, out=work_directory / "first")
    save_image(Image.open(results.folder / "learning-curve.png"), "tutorial-curve")


def save_comparison(work_directory: Path) -> None:
    """Save the learning curves of `COMPARISON_STUDY`, and a screenshot of its report."""
    results = run_study(COMPARISON_STUDY, out=work_directory / "bases")
    save_image(Image.open(results.folder / "learning-curve.png"), "learning-curves")
    page = report(results).page
    screenshot = work_directory / "report.png"
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",  # The sandbox does not start in a container, and the page is our own.
        "--hide-scrollbars",
        "--window-size=1000,1060",
        f"--screenshot={screenshot}",
        page.as_uri(),
    ]
    subprocess.run(command, check=True, capture_output=True)
    save_image(Image.open(screenshot), "report")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        save_frames()
        save_chain_graph(Path(directory))
        save_tutorial_curve(Path(directory))
        save_comparison(Path(directory))
