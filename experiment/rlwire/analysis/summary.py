"""The summary that is printed when an experiment ends."""

import shlex
import textwrap

from rlwire.analysis import caveats
from rlwire.analysis.aggregation.results_aggregates import get_summary_aggregates
from rlwire.analysis.formatting import (
    TextTable,
    escape_unprintable,
    format_interval,
    format_interval_column,
    truncate_middle,
)
from rlwire.analysis.measure_names import STEP_WEIGHTED_RETURN, Window, is_evaluation
from rlwire.analysis.ranking.grouping import build_summary_groups
from rlwire.analysis.ranking.sweep_selection import select_candidates
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.experiment.config.records import Config
from rlwire.experiment.config.specs import BuiltinSpec, parse_spec
from rlwire.experiment.storage.results import Results
from rlwire.glue.errors import format_count
from rlwire.glue.options import format_option

_MAX_GROUPS = 6
_MAX_ROWS = 10
_MAX_SWEEPS = 3
_MAX_LABEL_LENGTH = 60
_LINE_WIDTH = 100
_TRANSPORT_NAMES = {"grpc": "gRPC", "local": "the local channel"}


def format_summary(results: Results) -> str:
    """Return the scores of `results`, their caveats and the throughput, for a terminal."""
    groups = build_summary_groups(results)
    lines = []
    for group in groups[:_MAX_GROUPS]:
        if len(group.cohorts) == 1:
            lines += _format_single_config(group)
        else:
            lines += _format_ranking(group) + _format_held_out_scores(group)
        lines += [*caveats.list_group_caveats(group), ""]
    if omitted_groups := groups[_MAX_GROUPS:]:
        cohorts = [cohort for group in omitted_groups for cohort in group.cohorts]
        aborted_count = sum(int(cohort.is_aborted.sum()) for cohort in cohorts)
        lines.append(
            f"And {format_count(len(omitted_groups), 'more environment')}, "
            f"with {format_count(aborted_count, 'diverged or failed run')}."
        )
    lines += caveats.describe_step_weighting(groups[:_MAX_GROUPS])
    lines += caveats.describe_few_runs(groups)
    lines += caveats.list_results_caveats(get_summary_aggregates(results))
    lines += _format_default_options(results)
    lines += _format_throughput(results)
    if len(results.configs) > 1:
        lines.append(f"to compare them: rlwire report {shlex.quote(str(results.folder))}")
    lines.append(f"results in {results.folder}")
    return "\n".join(map(escape_unprintable, lines))


def _format_single_config(group: TaskGroup) -> list[str]:
    (cohort,) = group.cohorts
    rows = [
        [
            group.get_measure_title(measure),
            group.describe_window(measure, window),
            format_interval(group.score_cohort(cohort, measure, window).estimate),
        ]
        for measure in group.main_measures
        for window in _select_windows(group, measure)
    ]
    header = ["", "", "mean [95% interval]" if cohort.run_count > 1 else "mean"]
    heading = f"{cohort.label} on {group.title}, {format_count(cohort.run_count, 'run')}"
    return [heading, *TextTable(header, rows, text_columns=(0, 1, 2)).format_lines()]


def _format_ranking(group: TaskGroup) -> list[str]:
    cohorts = [score.cohort for score in group.select_top_scores(_MAX_ROWS)]

    def format_column(measure: str, window: Window) -> list[str]:
        scores = [group.score_cohort(cohort, measure, window) for cohort in cohorts]
        return format_interval_column([score.estimate for score in scores])

    columns = {
        "": [truncate_middle(cohort.label, _MAX_LABEL_LENGTH) for cohort in cohorts],
        "runs": [f"{cohort.run_count:,}" for cohort in cohorts],
    }
    for window in _select_windows(group, group.measure):
        columns[group.describe_window(group.measure, window)] = format_column(group.measure, window)
    if group.measure == STEP_WEIGHTED_RETURN:
        columns["return (per episode)"] = format_column("return", Window.WHOLE)
    table = TextTable.from_columns(columns, omitted_row_count=len(group.cohorts) - len(cohorts))
    title = group.get_measure_title(group.measure)
    return [f"{group.title}: mean {title} [95% interval], best first", *table.format_lines()]


def _format_held_out_scores(group: TaskGroup) -> list[str]:
    """Return the unbiased score of the best sweeps, because a ranking's top row is biased."""
    lines = []
    selected = [candidate for candidate in select_candidates(group) if candidate.is_held_out]
    for candidate in selected[:_MAX_SWEEPS]:
        if candidate.score.has_scores:
            lines.append(
                f"{truncate_middle(candidate.cohort.label, _MAX_LABEL_LENGTH)} is best on the even "
                f"runs. Held-out score on the odd runs: {format_interval(candidate.estimate)}."
            )
            lines += caveats.describe_grid_edge_selection(group, candidate.cohort)
    return lines


def _select_windows(group: TaskGroup, measure: str) -> list[Window]:
    if is_evaluation(measure):
        if group.cohorts[0].has_periodic_evaluation:
            return [Window.EARLY, Window.LATE]
        return [Window.LATE]
    has_windows = group.is_trained and group.budget.size > 1 and not group.is_partial
    if has_windows and measure != "total_reward":
        return [Window.EARLY, Window.LATE, Window.WHOLE]
    return [Window.WHOLE]


def _format_default_options(results: Results) -> list[str]:
    """List a single built-in agent's defaults, which depend on the task and the other options."""
    agent = results.configs[0].agent
    if len(results.configs) > 1 or not isinstance(parse_spec(agent.spec), BuiltinSpec):
        return []
    defaults = " ".join(
        f"{name}={format_option(value)}"
        for name, value in (agent.options or {}).items()
        if name not in agent.given and isinstance(value, str | int | float)
    )
    prefix = "chosen: "
    return textwrap.wrap(
        defaults,
        _LINE_WIDTH,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_on_hyphens=False,
    )


def _format_throughput(results: Results) -> list[str]:
    """Return a line such as "1,000 steps/s, direct link over gRPC", if any run has started."""
    links = sorted({_describe_link(config) for config in results.configs if config.link})
    if not links:
        return []
    line = "; ".join(links)
    if steps_per_second := results.manifest.steps_per_second:
        line = f"{steps_per_second:,.0f} steps/s, {line}"
    return [line]


def _describe_link(config: Config) -> str:
    if config.link == "hosted":
        return "hosted link: the agent ran in the environment's server"
    transports = (config.transport or "").split("+")
    names = " and ".join(name for key, name in _TRANSPORT_NAMES.items() if key in transports)
    if any(component.spec.startswith("tls:") for component in config.components):
        names = names.replace("gRPC", "gRPC with TLS")
    if not names:
        return f"{config.link} link"
    if config.link != "in-process":
        return f"{config.link} link over {names}"
    role = "environment" if parse_spec(config.environment.spec).is_server else "agent"
    return f"the {role} ran in a server, reached over {names}"
