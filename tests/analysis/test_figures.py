"""The content of figures."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.font_manager import get_font
from PIL import Image, ImageSequence

from rlwire.analysis.plots import curves
from rlwire.analysis.plots.layout import FigureGrid, use_style
from rlwire.analysis.plots.palette import AgentStyles
from rlwire.analysis.plots.surfaces import compute_value_surface, plot_value_surface
from rlwire.analysis.ranking.grouping import build_summary_groups
from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.experiment import report
from rlwire.experiment.replay.video import encode_gif
from rlwire.glue.errors import OptionError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def plot_returns(results):
    groups = build_summary_groups(results)
    with use_style():
        lines_by_group = curves.select_main_lines(groups, AgentStyles(groups))
        panels = [
            curves.Panel(group.name, group, "return", lines)
            for group, lines in zip(groups, lines_by_group, strict=True)
        ]
        return curves.plot_curves(panels)


def read_figure_data(results, file_name, **options):
    return pd.read_csv(report(results, replay=False, **options).page.with_name(file_name))


def get_legend_labels(grid):
    return [text.get_text() for text in grid.figure.legends[0].get_texts()]


def test_agent_colour_does_not_depend_on_rank(simulated):
    scores = {("x", "a"): 1.0, ("x", "b"): 2.0, ("y", "c"): 5.0, ("y", "b"): 3.0, ("y", "a"): 4.0}
    for (task, agent), score in scores.items():
        simulated.add(agent, [[score] * 2], env=task)
    grid = plot_returns(simulated.save())
    colours = {line.get_ydata()[0]: line.get_color() for axes in grid.panels for line in axes.lines}
    assert colours[scores["x", "a"]] == colours[scores["y", "a"]]
    assert colours[scores["x", "b"]] == colours[scores["y", "b"]]
    assert len(set(colours.values())) == 3
    assert get_legend_labels(grid) == ["a", "b", "c"]


@pytest.mark.parametrize(("noise", "bin_width"), [(0, 2), (3, 20)])
def test_smoothing_adapts_to_noise_and_preserves_mean(simulated, noise, bin_width):
    returns = np.linspace(0, 1, 400) + np.random.default_rng(0).normal(0, noise, (3, 400))
    grid = plot_returns(simulated.add("a", returns.tolist()).save())
    assert grid.panels[0].get_xlabel() == f"episode (means over {bin_width})"
    expected = returns.mean(axis=0).reshape(-1, bin_width).mean(axis=1)
    np.testing.assert_allclose([row["mean"] for row in grid.csv_rows], expected)


@pytest.mark.parametrize(("steps", "expected_label"), [(4_000, "4,000"), (2_000_000, "2M")])
def test_tick_labels_abbreviate_only_long_runs(simulated, steps, expected_label):
    grid = plot_returns(simulated.add("a", [[(1.0, steps)]], steps=steps).save())
    assert expected_label in [text.get_text() for text in grid.panels[0].get_xticklabels()]


@pytest.mark.usefixtures("skip_rendering")
def test_sparse_metric_does_not_set_smoothing_width(simulated):
    rng = np.random.default_rng(1)
    for name, interval in (("dense", 250), ("sparse", 2_000)):
        steps = range(interval, 12_001, interval)
        losses = [("loss", step, rng.random(2).tolist()) for step in steps]
        simulated.add(name, [[(0.0, 12_000)]] * 2, steps=12_000, metrics=losses)
    data = read_figure_data(simulated.save(), "1-loss.csv")
    assert data["label"].value_counts().to_dict() == {"dense": 24, "sparse": 6}


def test_band_is_clipped_to_observed_range(simulated):
    _, point = plot_returns(simulated.add("a", [[9.0, 500.0], [20.0, 100.0]]).save()).csv_rows
    assert (point["low"], point["high"]) == (9, 500)


def test_figure_uses_style_file(simulated, tmp_path):
    style = "figure.figsize: 3, 2\naxes.prop_cycle: cycler(color='r')"
    (tmp_path / "mine.mplstyle").write_text(style)
    written = report(simulated.add("a", [[1.0, 3.0]]).save(), style="mine.mplstyle", replay=False)
    with Image.open(written.page.with_name("1-return.png")) as image:
        assert image.width == 600
        assert (255, 0, 0, 255) in [colour for _, colour in image.getcolors(2**24)]


@pytest.mark.usefixtures("skip_rendering")
def test_figure_data_uses_requested_smoothing(simulated):
    results = simulated.add("a", [[1.0, 3.0, 5.0, 9.0]]).save()
    data = read_figure_data(results, "1-return.csv", smooth=2)
    assert data[["x", "mean"]].to_numpy().tolist() == [[1.5, 2], [3.5, 7]]


def test_invalid_mathtext_label_raises_option_error(simulated):
    results = simulated.add("$a^$", [[1.0]]).save()
    with pytest.raises(OptionError, match=r"(?s)cannot be drawn.*a\^"):
        report(results, style={"text.parse_math": True}, replay=False)


def test_legend_shows_labels_verbatim():
    labels = ["_hidden", "$a^$"]
    with use_style():
        grid = FigureGrid()
        lines = grid.panels[0].plot([0], [0], [1], [1])
        grid.add_legend(dict(zip(labels, lines, strict=True)))
        grid.render_png(50)
    assert get_legend_labels(grid) == labels


def test_pdf_embeds_font_subset_for_common_characters():
    with use_style({"font.family": "serif"}):
        grid = FigureGrid()
        (axes,) = grid.panels
        axes.set(xlabel="Sarsa(λ)", ylabel="Сарса")
        pdf = grid.render_pdf(50)
    assert b"+DejaVuSerif" in pdf
    assert b"/Type3" not in pdf
    subset = get_font(axes.xaxis.label.get_fontproperties().get_file())
    assert subset.get_char_index(ord("λ"))
    assert subset.num_glyphs < 200
    assert axes.yaxis.label.get_fontproperties().get_file() is None


def test_gif_keeps_colour_of_single_frame():
    frames = [Image.new("RGB", (60, 40), "white") for _ in range(9)]
    frames[4].paste((200, 30, 90), (10, 10, 14, 14))
    with Image.open(io.BytesIO(encode_gif(frames))) as gif:
        decoded = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_array_equal(decoded, frames[3:6])  # Consecutive equal frames are merged.


@pytest.mark.usefixtures("skip_rendering")
def test_random_search_is_plotted_against_each_option(simulated):
    for x, y in ((0.3, -1), (0.1, 5), (0.2, 2)):
        simulated.add("a", [[10.0 * x]] * 2, {"x": x, "y": y})
    data = read_figure_data(simulated.save(), "1-sensitivity-agent-y.csv")
    assert data[["value", "mean"]].to_numpy().tolist() == [[-1, 3], [2, 2], [5, 1]]


def test_value_surface_uses_task_axis_and_action_names():
    class LinearAgent:
        def values(self, lane, observations):
            return observations[0] @ np.ones((2, 3))

    with BuiltinEnvironmentFactory("mountain-car").open({}, [0], [0]) as environment:
        task = environment.task
    with use_style():
        grid = plot_value_surface(compute_value_surface(LinearAgent(), task), "title")
    assert grid.panels[0].get_ylabel() == "velocity"
    action_labels = [text.get_text() for text in grid.figure.axes[-1].get_yticklabels()]
    assert action_labels == list(task.action_names)
