"""Selects the configurations of a report by the patterns of `only` and `exclude`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from rlwire.analysis.options import ReportOptions
from rlwire.experiment.config.records import Config
from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.options import format_option


def is_selected(config: Config, options: ReportOptions) -> bool:
    """Return whether `config` matches a pattern of `only`, if any, and no pattern of `exclude`."""
    names = _list_names(config)
    if any(_matches_pattern(names, pattern) for pattern in options.exclude):
        return False
    return not options.only or any(_matches_pattern(names, pattern) for pattern in options.only)


def check_patterns(configs: Sequence[Config], options: ReportOptions) -> None:
    """Raise `OptionError` if a pattern matches none of `configs`, or if none is selected."""
    names = {name for config in configs for name in _list_names(config)}
    for option_name, patterns in (("only", options.only), ("exclude", options.exclude)):
        for pattern in patterns:
            if not _matches_pattern(names, pattern):
                raise OptionError(
                    f"{option_name}: no agent, environment, configuration or swept value matches "
                    f"{pattern!r:.80}. {format_suggestion(pattern, names)}"
                )
    if not any(is_selected(config, options) for config in configs):
        raise OptionError("only and exclude leave no configuration, expected at least one.")


def _list_names(config: Config) -> set[str]:
    swept_values = (
        f"{key.partition('.')[2]}={format_option(value)}" for key, value in config.swept.items()
    )
    return {config.label, config.agent.label, config.environment.label, *swept_values}


def _matches_pattern(names: set[str], pattern: str) -> bool:
    # Brackets are literal, since they occur in values such as order=[3, 5].
    return any(fnmatchcase(name, pattern.replace("[", "[[]")) for name in names)
