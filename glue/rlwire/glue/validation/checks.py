"""Validates observations, actions, metrics and models. `sender` names the source in each error."""

from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import spaces

from rlwire.glue import limits
from rlwire.glue.arrays import Array, Batch, Bytes, Floats, Ints
from rlwire.glue.errors import ProtocolError
from rlwire.glue.interfaces import Decision
from rlwire.glue.numerics.compilation import kernel
from rlwire.glue.spaces import Layout, Leaf
from rlwire.glue.task import MID, TERMINATED, TRUNCATED, Model, Task, Transitions

_MAX_FLOAT = float(np.finfo(np.float64).max)
_FINITE_BOUNDS = ((-_MAX_FLOAT,), (_MAX_FLOAT,))
_SKIP_NONE = 256  # Greater than any uint8 flag.
_MAX_PROBABILITY = 1 + 1e-6  # Allows for float32 rounding.


class ValueCheck:
    """Checks that numbers are finite and discrete values are in range.

    `label` is "action" or "observation". Only actions must be within the bounds of a Box.
    `row_name` says in an error what the rows of a batch are.
    """

    def __init__(self, layout: Layout, label: str, sender: str, row_name: str = "lane") -> None:
        self._row_name = row_name
        self._label = label
        self._sender = sender
        self._text_leaves: list[tuple[int, Leaf]] = []
        self._numeric_leaves: list[tuple[int, Leaf, Floats, bool]] = []
        for index, leaf in enumerate(layout.leaves):
            is_bounded = label == "action" or not isinstance(leaf.space, spaces.Box)
            if leaf.dtype == object:
                if label == "action":
                    self._text_leaves.append((index, leaf))
            elif is_bounded or leaf.dtype.kind == "f":
                bounds = leaf.bounds() if is_bounded else _FINITE_BOUNDS
                finite_bounds = np.clip(bounds, -_MAX_FLOAT, _MAX_FLOAT)
                self._numeric_leaves.append((index, leaf, finite_bounds, leaf.dtype == np.float16))

    def __call__(
        self, lanes: Ints, batch: Batch, flags: Bytes, skip_threshold: int = _SKIP_NONE
    ) -> None:
        """Raise ProtocolError if `batch` has an invalid value.

        Args:
            lanes: The lane of each row, for the error message.
            batch: The values to check.
            flags: A step type or reset flag for each row.
            skip_threshold: A row whose flag is at least this is unused, and is not checked.
        """
        for index, leaf, bounds, is_float16 in self._numeric_leaves:
            values = batch[index]
            if is_float16:  # Numba has no float16.
                values = values.astype(np.float32)
            if (flat_index := _find_out_of_bounds(values, bounds, flags, skip_threshold)) >= 0:
                row, element = divmod(flat_index, leaf.size)
                value = values.flat[flat_index]
                subscript = f"[{element}]" if leaf.shape else ""
                low, high = bounds[:, element % bounds.shape[1]]
                constraint = _describe_range(leaf, low, high)
                if leaf.dtype.kind == "i" and low <= value.byteswap() <= high:
                    constraint += ". In the other byte order it would fit: arrays are little-endian"
                raise self._create_error(leaf, f"{subscript} = {value}", lanes[row], constraint)
        for index, leaf in self._text_leaves:
            for lane, text, flag in zip(lanes, batch[index], flags, strict=True):
                if flag < skip_threshold and text not in leaf.space:
                    constraint = f"it must fit {leaf.space}"
                    raise self._create_error(leaf, f" = {text!r:.80}", lane, constraint)

    def check_all(self, batch: Batch) -> None:
        """Check every row of `batch`."""
        row_count = len(batch[0])
        self(np.arange(row_count, dtype=np.int32), batch, np.zeros(row_count, np.uint8))

    def _create_error(self, leaf: Leaf, value: str, lane: int, constraint: str) -> ProtocolError:
        name = leaf.label(self._label)
        return ProtocolError(
            f"{self._sender} gave {name}{value} in {self._row_name} {lane}, but {constraint}."
        )


def _describe_range(leaf: Leaf, low: float, high: float) -> str:
    if not isinstance(leaf.space, spaces.Box):
        return f"this task has choices 0 to {high:.0f}. Choices are numbered from zero"
    if (low, high) == (-_MAX_FLOAT, _MAX_FLOAT):
        return "it must be a finite number"
    return (
        f"it must be a finite number from {low:g} to {high:g}. In Python, "
        "gymnasium.wrappers.ClipAction or RescaleAction would make it fit"
    )


def validate_decision(
    decision: Decision, lanes: Ints, step_types: Bytes, check_actions: ValueCheck
) -> Decision:
    """Check the actions, and return `decision` with each lane of a non-finite action diverged."""
    if decision.diverged:  # The actions of diverged lanes are unused.
        step_types = np.where(np.isin(lanes, decision.diverged), np.uint8(TERMINATED), step_types)
    try:
        check_actions(lanes, decision.actions, step_types, TERMINATED)
    except ProtocolError:
        is_finite = np.ones(len(lanes), bool)
        for array in decision.actions:
            if array.dtype.kind == "f":
                is_finite &= np.isfinite(array).reshape(len(lanes), -1).all(axis=1)
        if not (diverged_lanes := lanes[~is_finite & (step_types < TERMINATED)].tolist()):
            raise
        decision = Decision(decision.actions, [*decision.diverged, *diverged_lanes])
        return validate_decision(decision, lanes, step_types, check_actions)
    return decision


def check_metrics(metrics: Mapping[str, Floats], lane_count: int, sender: str) -> None:
    """Check the number of metrics, and that each has a value for each lane."""
    if len(metrics) > limits.MAX_METRIC_NAMES:
        raise ProtocolError(
            f"{sender} gave {len(metrics):,} metrics, expected at most {limits.MAX_METRIC_NAMES}."
        )
    for name, values in metrics.items():
        if len(values) != lane_count:
            raise ProtocolError(
                f"{sender} gave {len(values):,} values of the metric {name!r:.80}, expected "
                f"{lane_count:,}: one for each requested lane."
            )


def check_diverged(diverged: Sequence[int], lanes: Ints, sender: str) -> None:
    """Check that `diverged` is a subset of `lanes`, with no duplicates."""
    if len(set(diverged)) < len(diverged) or not np.isin(diverged, lanes).all():
        raise ProtocolError(
            f"{sender} flagged lanes {list(diverged)!s:.80} as diverged, expected distinct lanes "
            f"from this step's {lanes.tolist()!s:.80}."
        )


def check_model(model: Model, task: Task, sender: str) -> None:
    """Check the values in a model's arrays. The codec checks their lengths."""
    ValueCheck(task.observations, "observation", sender).check_all(model.observations)
    action_count = np.prod(
        [
            np.nan if leaf.counts is None else np.prod(leaf.counts, dtype=float)
            for leaf in task.actions.leaves
        ]
    )
    offsets = model.offsets
    has_valid_offsets = (
        offsets[0] == 0
        and offsets[-1] == len(model.successors)
        and (offsets[1:] >= offsets[:-1]).all()
    )
    max_state = model.states - 1
    constraints = {
        f"actions is {model.actions}, expected the size of {task.action_space!s:.80}": (
            model.actions == action_count
        ),
        f"offsets must ascend from 0 to {len(model.successors)}, the number of successors": (
            has_valid_offsets
        ),
        f"successors must be from 0 to {max_state}": _is_in_range(model.successors, 0, max_state),
        "probabilities must be from 0 to 1": _is_in_range(model.probabilities, 0, _MAX_PROBABILITY),
        "start probabilities must be from 0 to 1": _is_in_range(model.start, 0, _MAX_PROBABILITY),
        "rewards must be finite": np.isfinite(model.rewards).all(),
    }
    _check_constraints(constraints, f"{sender} gave an invalid model")


def check_transitions(transitions: Transitions, task: Task, sender: str, label: str) -> None:
    """Check the values in `transitions`, which `label` names. The codec checks their lengths."""
    constraints = {
        "they must have at least one transition": len(transitions.lanes),
        f"kinds must be from {MID} to {TRUNCATED}": (
            _is_in_range(transitions.step_types, MID, TRUNCATED)
        ),
        "rewards must be finite": np.isfinite(transitions.rewards).all(),
    }
    _check_constraints(constraints, f"{sender} gave invalid {label}")
    observation_check = ValueCheck(task.observations, "observation", sender, "transition")
    observation_check.check_all(transitions.observations)
    observation_check.check_all(transitions.next_observations)
    ValueCheck(task.actions, "action", sender, "transition").check_all(transitions.actions)


def _check_constraints(constraints: Mapping[str, object], error_prefix: str) -> None:
    for description, is_satisfied in constraints.items():
        if not is_satisfied:
            raise ProtocolError(f"{error_prefix}: {description}.")


def _is_in_range(values: Array, low: float, high: float) -> bool:
    return bool(((values >= low) & (values <= high)).all())


@kernel
def _find_out_of_bounds(values: Array, bounds: Floats, flags: Bytes, skip_threshold: int) -> int:
    """Return the flat index of the first value outside `bounds`, or -1.

    `bounds` has a row of lower and a row of upper bounds, with one column for each element of a
    row of `values`, or a single column for all.
    """
    column_count = np.uint32(bounds.shape[1])
    column = np.uint32(0)
    for index, value in enumerate(values.flat):
        is_in_bounds = bounds[0, column] <= value <= bounds[1, column]
        if not is_in_bounds and flags[index * len(flags) // values.size] < skip_threshold:
            return index
        column = np.uint32(0 if column + 1 == column_count else column + 1)
    return -1
