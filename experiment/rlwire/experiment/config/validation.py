"""Validated, immutable settings, and how layers of settings override each other."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, ValidationInfo, field_validator, model_validator

from rlwire.experiment.config.settings import (
    BUDGET,
    EXECUTION,
    FIELDS,
    BudgetFields,
    ExecutionFields,
    ExperimentFields,
)
from rlwire.experiment.config.sources import SOURCE_SETTINGS, resolve_source
from rlwire.glue.loop.plan import Budget
from rlwire.glue.options import StrictModel, validate
from rlwire.glue.transport.address import ClientOptions, read_file, read_token

DEFAULT_EVALUATION_EPISODES = 10
BUDGET_UNITS = frozenset({"episodes", "steps"})
_EVALUATION_INTERVALS = frozenset({"evaluate_every", "evaluate_steps"})


class Record(StrictModel):
    """An immutable model whose JSON may hold infinity and NaN."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class _BoundedRecord(Record):
    @field_validator("*")
    @classmethod
    def _check_bounds(cls, value: Any, info: ValidationInfo) -> Any:
        setting = FIELDS.get(info.field_name or "")
        if setting and isinstance(value, int | float) and (bounds := setting.metadata["bounds"]):
            minimum, maximum = bounds
            if not minimum <= value <= maximum:
                raise ValueError(f"it should be from {minimum:g} to {int(maximum):,}")
        return value


class BudgetSettings(_BoundedRecord, BudgetFields):
    """A validated budget and step limit."""

    @model_validator(mode="after")
    def _require_one_unit(self) -> Self:
        if self.episodes and self.steps:
            raise ValueError("a run's budget is episodes or steps, not both")
        return self

    def get_budget(self, *overrides: Mapping[str, Any]) -> BudgetSettings:
        """Return only the budget's settings, with each of `overrides` applied in order."""
        values = merge_layers(dict(self), *overrides)
        return BudgetSettings(**{name: values.get(name) for name in BUDGET})

    def to_loop_budget(self) -> Budget:
        """Return the loop's form of the budget, in which 0 leaves a value to the task."""
        return Budget(self.episodes or 0, self.steps or 0, self.max_steps or 0)


class Settings(BudgetSettings, ExperimentFields):
    """The validated settings that determine an experiment's rows."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_evaluation(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        values = _expand_zero_steps(values)
        if values.get("evaluate"):
            return values
        if any(map(values.get, ("evaluate_only", *_EVALUATION_INTERVALS))):
            return {**values, "evaluate": DEFAULT_EVALUATION_EPISODES}
        return values

    @field_validator("log_every", mode="before")
    @classmethod
    def _check_log_interval(cls, value: Any) -> Any:
        if isinstance(value, str) and not (value == "episode" or value.isdecimal()):
            raise ValueError("it should be a number of steps, or episode")
        return value

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.evaluate_every and self.evaluate_steps:
            raise ValueError("set evaluate_every or evaluate_steps, not both")
        if self.evaluate_only and self.evaluates_during_training:
            raise ValueError("evaluate_only has no training during which to evaluate")
        return self

    @property
    def training_copy_count(self) -> int:
        """The copies of the environment that each run opens. Evaluation needs only one."""
        return 1 if self.evaluate_only else self.num_envs

    @property
    def evaluates_during_training(self) -> bool:
        """Whether an evaluation interval is set."""
        return bool(self.evaluate_every or self.evaluate_steps)


class ExecutionOptions(_BoundedRecord, ExecutionFields):
    """The validated settings that determine how runs are executed."""

    @property
    def is_inline(self) -> bool:
        """Whether user code runs in the calling process."""
        return self.debug or self.in_process

    def read_client_options(self) -> ClientOptions:
        """Return the connection settings, with the token and the certificate read from disk."""
        return ClientOptions(
            timeout=self.timeout,
            wait=self.wait,
            token=read_token(self.token_file),
            trusted_certificates=read_file(self.tls_ca, "certificate") if self.tls_ca else b"",
            insecure=self.insecure,
            transport=self.transport,
        )


def merge_layers(base: Mapping[str, Any], *overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with each of `overrides` applied in order.

    A value of None overrides nothing. Any other also removes the earlier settings that contradict
    it: for example, `steps` removes `episodes`.
    """
    values = dict(base)
    for override in overrides:
        specified = {name: value for name, value in override.items() if value is not None}
        removed_names: set[str] = set()
        for alternatives in (BUDGET_UNITS, _EVALUATION_INTERVALS):
            if specified.keys() & alternatives:
                removed_names |= alternatives
        if 0 in map(specified.get, ("evaluate", "steps")) or specified.get("evaluate_only"):
            removed_names |= _EVALUATION_INTERVALS
        values = {name: value for name, value in values.items() if name not in removed_names}
        values |= specified
    return _expand_zero_steps(values)


def _expand_zero_steps(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `values` in which `steps=0` has become `evaluate_only`."""
    steps = values.get("steps")
    if steps != 0 or isinstance(steps, bool) or values.get("episodes"):
        return dict(values)
    return {name: values[name] for name in values if name != "steps"} | {"evaluate_only": True}


def validate_settings(*layers: Mapping[str, Any]) -> tuple[Settings, ExecutionOptions]:
    """Validate a study's settings and a caller's keywords. Later `layers` override earlier ones."""
    values = merge_layers({}, *layers)
    for name in values.keys() & SOURCE_SETTINGS:
        values[name] = resolve_source(values[name], Path.cwd())
    execution_values = {name: values.pop(name) for name in EXECUTION if name in values}
    settings = validate(Settings, values, "run", EXECUTION)
    return settings, validate(ExecutionOptions, execution_values, "run")
