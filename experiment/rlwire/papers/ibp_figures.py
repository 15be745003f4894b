"""Figures 1 to 3 of the IBP-V paper. Each `draw_` function writes a PNG file to `path`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rlwire.analysis.plots.palette import BLACK, BLUE, GREEN, RED, LineStyle
from rlwire.glue.arrays import Floats
from rlwire.papers.ibp_runs import (
    DISCOUNTS,
    FEATURE_PERIOD,
    ONLINE_STEP_COUNT,
    EtaCurves,
    compute_remaining_error,
)

_DPI = 90
_DISCOUNT_COLOURS = {0.5: BLACK, 0.7: GREEN, 0.9: RED, 0.99: BLUE}
_LINE_STYLES: dict[str, LineStyle] = {
    "IBP-V": {"color": BLUE, "linestyle": "-"},
    "IBP-V-cor": {"color": GREEN, "linestyle": "-"},
    "IBP-V-sps": {"color": BLUE, "linestyle": "--"},
    "IBP-B": {"color": RED, "linestyle": "-"},
    "IBP-B-sps": {"color": RED, "linestyle": "--"},
    "RFP": {"color": BLACK, "linestyle": "-"},
    "TD": {"color": BLACK, "linestyle": "-"},
    "TD, 5α": {"color": BLACK, "linestyle": ":"},
}


def draw_two_states(path: Path) -> None:
    """Draw Figure 1: √ρ after one BEBF, in the direction of each reward vector."""
    figure = Figure(figsize=(6.4, 5), layout="constrained")
    axes = figure.subplots()
    # The curves turn sharply near the diagonal, so the angles are densest there.
    angles = np.pi / 4 + np.pi / 2 * np.linspace(-1, 1, 121) ** 3
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    axes.plot(*np.vstack([directions, -directions]).T, "k:", linewidth=1, label="r")
    for discount, colour in _DISCOUNT_COLOURS.items():
        rhos = [
            compute_remaining_error(rewards, discount, "residual-gradient")
            for rewards in directions
        ]
        points = np.sqrt(rhos)[:, None] * directions
        axes.plot(*np.vstack([points, -points]).T, color=colour, label=f"γ = {discount}")
        # The worst case of Proposition 1 is at the angles t for which sin 2t = γ.
        angle = np.arcsin(discount) / 2
        peaks = np.array([angle, np.pi / 2 - angle, np.pi + angle, 3 * np.pi / 2 - angle])
        x = discount * np.cos(peaks)
        y = discount * np.sin(peaks)
        axes.plot(x, y, "o", color=colour, markersize=4)
    axes.set(aspect="equal", xlabel="r₁", ylabel="r₂", title="√ρ in the direction of each reward r")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=_DPI, bbox_inches="tight")


def draw_batch(path: Path, curves: EtaCurves) -> None:
    """Draw Figure 2: the batch methods' η against the number of refined features."""

    def draw_panel(axes: Axes, etas_by_method: dict[str, Floats]) -> None:
        for method, etas in etas_by_method.items():
            axes.plot(etas.mean(axis=0), label=method, **_LINE_STYLES[method])
        axes.set_ylim(bottom=0)

    _draw_settings(path, curves, draw_panel, "refined features", "mean η")


def draw_online(path: Path, curves: EtaCurves) -> None:
    """Draw Figure 3: the online methods' η against steps, with a line at each new feature."""

    def draw_panel(axes: Axes, etas_by_method: dict[str, Floats]) -> None:
        for step in range(FEATURE_PERIOD, ONLINE_STEP_COUNT, FEATURE_PERIOD):
            axes.axvline(step / 1_000, color="#bbbbbb", linestyle=":", linewidth=1)
        for method, etas in etas_by_method.items():
            x = np.linspace(0, ONLINE_STEP_COUNT / 1_000, etas.shape[1])
            axes.plot(x, np.log10(etas.mean(axis=0)), label=method, **_LINE_STYLES[method])

    _draw_settings(path, curves, draw_panel, "thousands of steps", "log₁₀ of mean η")


def _draw_settings(
    path: Path,
    curves: EtaCurves,
    draw_panel: Callable[[Axes, dict[str, Floats]], None],
    x_label: str,
    y_label: str,
) -> None:
    """Call `draw_panel` for each setting, with a row for each M and a column for each γ."""
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    panels = figure.subplots(len(curves) // len(DISCOUNTS), len(DISCOUNTS), squeeze=False)
    for axes, (setting, etas_by_method) in zip(panels.flat, curves.items(), strict=True):
        axes.set_title(f"M = {setting.feature_count:,}, γ = {setting.discount}", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        draw_panel(axes, etas_by_method)
    figure.supxlabel(x_label, fontsize="medium")
    figure.supylabel(y_label, fontsize="medium")
    handles, labels = panels[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    figure.savefig(path, dpi=_DPI)
