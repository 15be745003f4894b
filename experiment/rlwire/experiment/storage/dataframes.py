"""Converts a table to a pandas DataFrame, with columns that describe each row's configuration."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from rlwire.experiment.config.components import ROLES
from rlwire.experiment.config.records import ComponentRecord, Config
from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError
from rlwire.glue.options import format_option, parse_options


def build_dataframe(rows: Array, configs: Sequence[Config]) -> Any:
    """Return `rows`, with the labels and options of `configs` after the column `config`."""
    if not find_spec("pandas"):
        raise OptionError("to_dataframe needs pandas. Install rlwire with its pandas extra.")
    import pandas as pd

    columns: dict[str, list[Any]] = {"label": [config.label for config in configs]}
    for role in ROLES:
        columns[role] = [getattr(config, role).label for config in configs]
    for role in ROLES:
        components = [getattr(config, role) for config in configs]
        for name, values in _collect_option_columns(components).items():
            columns[f"{role}.{name}"] = values
    frame = pd.DataFrame(rows)
    for index, (name, values) in enumerate(columns.items(), 1):
        is_text = any(isinstance(value, str) for value in values)
        # A categorical column stores each text once, not once for each row.
        by_config = (
            pd.Categorical(values, _list_unique(values)) if is_text else pd.Series(values).array
        )
        frame.insert(index, name, by_config.take(rows["config"]))
    return frame


def _collect_option_columns(components: Sequence[ComponentRecord]) -> dict[str, list[Any]]:
    """Return the effective value of each option that is user-specified in any of `components`."""
    all_options = [parse_options(each.given) | (each.options or {}) for each in components]
    columns = {}
    for name in dict.fromkeys(name for component in components for name in component.given):
        values = [options.get(name) for options in all_options]
        if not all(isinstance(value, int | float | None) for value in values):
            values = [None if value is None else format_option(value) for value in values]
        columns[name] = values
    return columns


def _list_unique(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(value for value in values if value is not None))
