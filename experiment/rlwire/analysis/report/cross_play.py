"""The report's cross-play tables: each agent against each other, in each seat of a game."""

from collections import defaultdict
from collections.abc import Sequence

from rlwire.analysis.formatting import TextTable, format_interval_column
from rlwire.analysis.measure_names import STEP_WEIGHTED_RETURN
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.analysis.report.directory import ReportDirectory, SavedTable
from rlwire.experiment.storage.player_configs import Seating
from rlwire.experiment.storage.player_results import PlayerResults

_MAX_TABLES = 20
_MAX_ROWS = 50
_MAX_COLUMNS = 20


def is_game(group: TaskGroup) -> bool:
    """Return whether `group` is one seat of a game, or a game that generates its players."""
    task = group.config.task
    return _get_seating(group) is not None or bool(task and task.players is not None)


def save_cross_play_tables(
    groups: Sequence[TaskGroup], directory: ReportDirectory
) -> list[SavedTable]:
    """Save a table for each seat of each game, with a column for each group's opponents."""
    groups_by_seat: dict[tuple[str, str], dict[TaskGroup, str]] = defaultdict(dict)
    for group in groups:
        if (seating := _get_seating(group)) and seating.opponents and group.cohorts:
            title = group.title.replace(f" against {seating.opponents}", "", 1)
            groups_by_seat[title, _describe_score(group)][group] = seating.opponents
    return [
        directory.save_table(
            "all",
            f"cross-play-{number}",
            _build_table(opponents_by_group),
            f"{title}. Mean {score_name} of the row's agent against the column's [95% interval].",
        )
        for number, ((title, score_name), opponents_by_group) in enumerate(
            list(groups_by_seat.items())[:_MAX_TABLES], 1
        )
    ]


def _get_seating(group: TaskGroup) -> Seating | None:
    results = (group.cohorts or group.unmeasured_cohorts)[0].results
    return results.seatings.get(group.config.config) if isinstance(results, PlayerResults) else None


def _select_measure(group: TaskGroup) -> str:
    """A game counts once, whatever its length."""
    return "return" if group.measure == STEP_WEIGHTED_RETURN else group.measure


def _describe_score(group: TaskGroup) -> str:
    measure = _select_measure(group)
    return f"{group.get_measure_title(measure)} ({group.describe_window(measure, group.window)})"


def _build_table(opponents_by_group: dict[TaskGroup, str]) -> TextTable:
    groups = sorted(opponents_by_group, key=lambda group: group.config.config)[:_MAX_COLUMNS]
    labels = list(dict.fromkeys(cohort.label for group in groups for cohort in group.cohorts))
    estimates = {
        (cohort.label, group): group.score_cohort(
            cohort, _select_measure(group), group.window
        ).estimate
        for group in groups
        for cohort in group.cohorts
    }
    cells = dict(zip(estimates, format_interval_column([*estimates.values()]), strict=True))
    rows = [
        [label, *(cells.get((label, group), "") for group in groups)]
        for label in labels[:_MAX_ROWS]
    ]
    header = ["agent", *(f"against {opponents_by_group[group]}" for group in groups)]
    return TextTable(header, rows, omitted_row_count=len(labels) - len(rows))
