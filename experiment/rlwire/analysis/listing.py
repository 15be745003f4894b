"""The tables of `rlwire ls`. They read only experiment.json and runs.csv."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from rlwire.analysis.formatting import TextTable, truncate_middle
from rlwire.experiment.config.budgets import get_effective_budget
from rlwire.experiment.config.records import Config
from rlwire.experiment.storage.manifest import MANIFEST
from rlwire.experiment.storage.results import Results, load
from rlwire.glue.errors import OptionError, format_count

_MAX_DEPTH = 3  # The working directory may be the root of a large tree.
_MAX_LABEL_LENGTH = 50


def format_listing(directory: Path) -> str:
    """List the configurations in `directory` if it holds results, or else those under it."""
    if not directory.is_dir():
        raise OptionError(f"{directory} is not a directory.")
    if (directory / MANIFEST).is_file():
        return "\n".join(_build_config_table(load(directory)).format_lines())
    rows = [_describe_experiment(path) for path in _find_results_directories(directory)]
    if not rows:
        return f"There are no results within {_MAX_DEPTH} levels of {directory}."
    rows.sort(key=lambda row: row[1])
    header = ["directory", "started", "status", "runs", "budget", "stored", "experiment"]
    return "\n".join(TextTable(header, rows, text_columns=(0, 1, 2, 4, 5, 6)).format_lines())


def _find_results_directories(root: Path) -> Iterator[Path]:
    for path, directory_names, file_names in root.walk():
        is_results = MANIFEST in file_names
        if is_results:
            yield path
        is_last_level = is_results or len(path.relative_to(root).parts) >= _MAX_DEPTH
        visible_names = [name for name in directory_names if not name.startswith(".")]
        directory_names[:] = [] if is_last_level else sorted(visible_names)


def _describe_experiment(path: Path) -> list[str]:
    try:
        results = load(path)
        ended_count = int((results.runs["outcome"] != "failed").sum())
        started = datetime.fromisoformat(results.manifest.created).astimezone()
    except OptionError, OSError, ValueError:
        return [str(path), "", "unreadable", "", "", "", f"For the cause: rlwire ls {path}"]
    manifest = results.manifest
    configs = results.configs
    budgets = {_describe_budget(results, config) for config in configs}
    title = configs[0].label
    if manifest.study:
        title = f"{Path(manifest.study).name}, {format_count(len(configs), 'configuration')}"
    settings = manifest.settings
    is_stored = {"agents": settings.save_agents, "transitions": settings.record}
    return [
        str(path),
        f"{started:%Y-%m-%d %H:%M}",
        manifest.status,
        f"{ended_count:,}/{len(configs) * settings.runs:,}",
        budgets.pop() if len(budgets) == 1 else "various",
        ", ".join(name for name in is_stored if is_stored[name]),
        truncate_middle(title, _MAX_LABEL_LENGTH),
    ]


def _build_config_table(results: Results) -> TextTable:
    counts = Counter(results.runs[["config", "outcome"]].tolist())
    outcomes = ("finished", "diverged", "failed")
    rows = []
    for config in results.configs:
        run_counts = [counts[config.config, outcome] for outcome in outcomes]
        run_counts.append(results.manifest.settings.runs - sum(run_counts))
        budget = _describe_budget(results, config)
        rows.append([str(config.config), config.label, budget, *map("{:,}".format, run_counts)])
    return TextTable(["config", "label", "budget", *outcomes, "pending"], rows, (1, 2))


def _describe_budget(results: Results, config: Config) -> str:
    if results.manifest.settings.evaluate_only:
        return "evaluation"
    budget = get_effective_budget(config)
    return format_count(budget.size, budget.unit)
