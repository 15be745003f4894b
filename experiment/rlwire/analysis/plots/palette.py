"""The colours of every figure, and the line style of each agent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlwire.analysis.ranking.task_group import TaskGroup

# Okabe and Ito's palette, which colour-blind readers can distinguish.
BLUE = "#0072b2"
RED = "#d55e00"
GREEN = "#009e73"
PINK = "#cc79a7"
ORANGE = "#e69f00"
SKY_BLUE = "#56b4e9"
BLACK = "#333333"
GREY = "#999999"
COLOURS = (BLUE, RED, GREEN, PINK, ORANGE, SKY_BLUE, BLACK, GREY)
DASH_PATTERNS = ("-", "--", ":", "-.")
MAX_LINES = len(COLOURS)

type LineStyle = dict[str, Any]  # Keyword arguments for `Axes.plot`.


class AgentStyles:
    """Maps an agent's label to its line style, by the study's order and not by rank.

    Attributes:
        indices: Each agent's index in the colour cycle. Agents that are plotted come first.
    """

    def __init__(self, groups: Sequence[TaskGroup]) -> None:
        labels = dict.fromkeys(cohort.agent_label for group in groups for cohort in group.cohorts)
        plotted_labels = {
            score.cohort.agent_label
            for group in groups
            for score in group.select_top_scores(MAX_LINES)
        }
        ordered_labels = sorted(labels, key=lambda label: label not in plotted_labels)
        self.indices = {label: index for index, label in enumerate(ordered_labels)}

    def __getitem__(self, agent_label: str) -> LineStyle:
        return get_agent_style(self.indices[agent_label])


def get_agent_style(index: int) -> LineStyle:
    """Return the style of the agent `index`, with a colour from the active Matplotlib style."""
    import matplotlib

    colours = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", COLOURS)
    cycle, colour_index = divmod(index, len(colours))
    dash_pattern = DASH_PATTERNS[cycle % len(DASH_PATTERNS)]
    return {"color": colours[colour_index], "linestyle": dash_pattern}


def get_setting_style(index: int, count: int) -> LineStyle:
    """Return the style of one of an agent's `count` settings, in a colour that no agent has."""
    import matplotlib

    return {"color": matplotlib.colormaps["viridis"](0.88 * index / max(count - 1, 1))}
