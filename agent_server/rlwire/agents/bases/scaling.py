"""Scales inputs to [0, 1]: by their bounds where usable, and otherwise by running statistics."""

import functools
import logging
import math
from abc import abstractmethod
from typing import Annotated, Literal, NamedTuple, override

import numpy as np
from pydantic import AfterValidator, Field

from rlwire.agents.bases.basis import Features, Purpose
from rlwire.agents.bases.inputs import Inputs, KernelBasis
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.numerics.arithmetic import update_running_moments
from rlwire.glue.numerics.binding import BoundKernel, step_kernel
from rlwire.glue.numerics.compilation import inline
from rlwire.glue.options import Options

MAX_USABLE_SPAN = 1e4  # Bounds that are further apart rarely describe the actual values.
MAX_MAGNITUDE = 1e150  # Inputs are clipped to this, so that their squares are finite.
_MIN_SPAN = 1e-300
_MAX_LISTED_AXES = 64  # With more axes, the effective option does not list each axis's bounds.
_SQUASH_DEVIATIONS = 2.0  # A value this many standard deviations above the mean is scaled to 0.85.
_HALF_WEIGHT_COUNT = 1_000  # This many first values have the same total weight as all later ones.
# An `auto` axis becomes adaptive unless its first values cover this fraction of its bounds.
_PROBE_COUNT = 1_000
_MIN_COVERAGE = 0.1

_LOW, _INVERSE_SPAN, _WAS_CLIPPED = range(3)  # The columns of a scaling table.
# The statistics that a lane keeps for each tracked axis.
_COUNT, _TOTAL_WEIGHT, _MEAN, _SQUARED_DEVIATIONS, _MODE, _MINIMUM, _MAXIMUM = range(7)
_ADAPTIVE, _PROBING, _BOUNDED = range(3)  # The values of _MODE.


def _check_interval(interval: tuple[float, float]) -> tuple[float, float]:
    low, high = interval
    if not _MIN_SPAN < high - low < math.inf:
        raise ValueError(f"each low must be below its high, but one interval is {list(interval)}")
    return interval


Interval = Annotated[tuple[float, float], AfterValidator(_check_interval)]


class ScaledOptions(Options):
    """The options of every basis that scales its inputs."""

    bounds: (
        tuple[Interval | Literal["adaptive", "auto"], ...]
        | Literal["task", "adaptive", "auto"]
        | None
    ) = Field(
        None,
        description="For each axis, the [low, high] that is scaled to [0, 1]; task, for the task's "
        "bounds; adaptive, to follow the observed values; or auto, for the task's bounds unless "
        "they prove far too wide. By default the learner chooses auto or task.",
    )


class AdaptiveScales(NamedTuple):
    """For each axis, the parameters of ½ + ½ (v − m) / √((v − m)² + 4s²)."""

    is_adaptive: Array
    means: Floats  # m
    squared_spreads: Floats  # 4s²


class ScaledBasis[Settings: ScaledOptions](KernelBasis[Settings]):
    """A basis whose kernel reads `scale_input(rows[i, axis], self.scaling, axis)`."""

    def __init__(self, settings: Settings, purpose: Purpose) -> None:
        inputs = self.inputs = Inputs(purpose.task.observations)
        low = inputs.low.copy()
        high = inputs.high.copy()
        with np.errstate(over="ignore", invalid="ignore"):
            span = high - low
        has_bounds = (span > _MIN_SPAN) & ((span <= MAX_USABLE_SPAN) | inputs.is_discrete)
        bounds = settings.bounds or "task"
        entries = settings.bounds if isinstance(settings.bounds, tuple) else (bounds,) * inputs.size
        inputs.check_option_length("bounds", len(entries))
        for axis, entry in enumerate(entries):
            if isinstance(entry, tuple):
                low[axis], high[axis] = entry
                has_bounds[axis] = True
        is_adaptive = ~has_bounds | [entry == "adaptive" for entry in entries]
        is_continuous = np.isinf(inputs.value_counts)
        is_auto = ~is_adaptive & [entry == "auto" for entry in entries] & is_continuous
        low[is_adaptive] = 0.0
        high[is_adaptive] = 1.0
        self.scaling: Floats = create_scaling_table(low, high)

        self._tracked_axes = np.flatnonzero(is_adaptive | is_auto).astype(np.int32)
        self._moments = purpose.arrays.zeros((len(self._tracked_axes), 7))
        self._moments[:, :, _MODE] = np.where(is_auto, _PROBING, _ADAPTIVE)[self._tracked_axes]
        self._has_auto_axes = bool(is_auto.any())
        self.adapts = bool(len(self._tracked_axes))

        effective_bounds: object = bounds
        if inputs.size <= _MAX_LISTED_AXES:
            effective_bounds = tuple(
                "adaptive" if is_adaptive[axis] else "auto" if is_auto[axis] else interval
                for axis, interval in enumerate(zip(low.tolist(), high.tolist(), strict=True))
            )
        super().__init__(settings.model_copy(update={"bounds": effective_bounds}), purpose)

    @abstractmethod
    def bind_features(self, rows: Floats, features: Features) -> BoundKernel:
        """Return the kernel that computes the `features` of `rows`, whose bounds are `scaling`."""

    @override
    def bind_fill(self, rows: Floats, features: Features) -> list[BoundKernel]:
        if not self.adapts:
            return [self.bind_features(rows, features)]
        squashed_rows = np.zeros_like(rows)
        squash = _squash_adaptive_axes.bind(
            rows, self._tracked_axes, self._moments, self.scaling, squashed_rows
        )
        return [squash, self.bind_features(squashed_rows, features)]

    def get_adaptive_scales(self, lane: int) -> AdaptiveScales:
        """Return the current parameters of the adaptive scaling in `lane`."""
        moments = np.zeros((self.inputs.size, self._moments.shape[2]))
        moments[:, _MODE] = _BOUNDED
        moments[self._tracked_axes] = self._moments[lane]
        variances = moments[:, _SQUARED_DEVIATIONS] / np.maximum(moments[:, _TOTAL_WEIGHT], 1)
        return AdaptiveScales(
            moments[:, _MODE] == _ADAPTIVE, moments[:, _MEAN], _SQUASH_DEVIATIONS**2 * variances
        )

    @override
    def bind_observe(self, rows: Floats) -> list[BoundKernel]:
        update = _update_statistics.bind(rows, self._tracked_axes, self._moments, self.scaling)
        return [update.with_handler(lambda _: self.refresh())]

    @override
    def refresh(self) -> None:
        super().refresh()
        # Once every lane uses the task's bounds, steps can skip the adaptation.
        self.adapts = bool((self._moments[:, :, _MODE] != _BOUNDED).any())

    @override
    def close(self) -> None:
        clipped_axes = np.flatnonzero(self.scaling[:, _WAS_CLIPPED])
        if clipped_axes.size:
            axis = int(clipped_axes[0])
            low, inverse_span, _ = self.scaling[axis].tolist()
            _warn_of_clipping(self.inputs.format_axis(axis), low, low + 1 / inverse_span)

    @override
    def learned(self, lane: int) -> dict[str, Array]:
        moments = self._moments[lane] if self._has_auto_axes else self._moments[lane, :, :_MODE]
        return {"input_moments": moments} if len(moments) else {}

    @override
    def load_learned(self, lane: int, learned: dict[str, Floats]) -> None:
        for name, moments in self.learned(lane).items():
            moments[...] = learned[name]
        self.refresh()


def create_scaling_table(low: Floats, high: Floats) -> Floats:
    """Return a row for each axis: `low`, 1 / (`high` − `low`), and a flag that records clipping."""
    return np.stack([low, 1 / (high - low), np.zeros(len(low))], axis=1)


@inline
def scale_input(value: float, scaling: Floats, axis: int) -> float:
    """Return `value` scaled and clipped to [0, 1]. NaN gives 0, so it is safe as an index."""
    scaled: float = (value - scaling[axis, _LOW]) * scaling[axis, _INVERSE_SPAN]
    if 0 < scaled <= 1:
        return scaled
    if abs(scaled - 0.5) > 1:
        scaling[axis, _WAS_CLIPPED] = 1
    return 1.0 if scaled > 1 else 0.0


@functools.lru_cache(maxsize=256)  # Each warning is logged once, however many runs there are.
def _warn_of_clipping(axis_label: str, low: float, high: float) -> None:
    logging.getLogger("rlwire").warning(
        f"{axis_label} went far outside its bounds of {low:g} to {high:g}, and the basis clips "
        "such values. Widen the observation space, or set the agent option bounds=adaptive."
    )


@step_kernel
def _update_statistics(
    lanes: Ints, rows: Floats, tracked_axes: Ints, moments: Floats, scaling: Floats
) -> bool:
    """Add `rows` to `moments`, and return whether any `auto` axis switched to the task's bounds.

    Later values have decreasing weights. Otherwise the scale would contract around the states that
    a run visits most, and change the meaning of its weights.
    """
    any_switched = False
    for i, lane in enumerate(lanes):
        for index, axis in enumerate(tracked_axes):
            value = rows[i, axis]
            statistics = moments[lane, index]
            if statistics[_MODE] == _BOUNDED or not abs(value) < MAX_MAGNITUDE:
                continue
            count = statistics[_COUNT]
            if statistics[_MODE] == _PROBING:
                statistics[_MINIMUM] = min(statistics[_MINIMUM], value) if count else value
                statistics[_MAXIMUM] = max(statistics[_MAXIMUM], value) if count else value
                observed_span = statistics[_MAXIMUM] - statistics[_MINIMUM]
                if observed_span * scaling[axis, _INVERSE_SPAN] >= _MIN_COVERAGE:
                    statistics[_MODE] = _BOUNDED
                    any_switched = True
                elif count >= _PROBE_COUNT:
                    statistics[_MODE] = _ADAPTIVE
            statistics[_COUNT] += 1
            weight = 1 / (1 + count / _HALF_WEIGHT_COUNT) ** 2
            update_running_moments(statistics, _TOTAL_WEIGHT, value, weight)
    return any_switched


@step_kernel
def _squash_adaptive_axes(
    lanes: Ints, rows: Floats, tracked_axes: Ints, moments: Floats, scaling: Floats, output: Floats
) -> None:
    """Copy `rows` to `output`, with a sigmoid that is nearly linear around each axis's mean."""
    for i, lane in enumerate(lanes):
        for axis in range(rows.shape[1]):
            output[i, axis] = rows[i, axis]
        for index, axis in enumerate(tracked_axes):
            statistics = moments[lane, index]
            if statistics[_MODE] != _ADAPTIVE:
                continue
            deviation = min(max(rows[i, axis], -MAX_MAGNITUDE), MAX_MAGNITUDE) - statistics[_MEAN]
            total_weight = max(statistics[_TOTAL_WEIGHT], 1.0)
            squared_spread = _SQUASH_DEVIATIONS**2 * statistics[_SQUARED_DEVIATIONS] / total_weight
            norm = math.sqrt(deviation**2 + squared_spread)
            squashed = 0.5 + 0.5 * deviation / norm if norm > 0 else 0.5
            # This is the inverse of `scale_input`.
            output[i, axis] = scaling[axis, _LOW] + squashed / scaling[axis, _INVERSE_SPAN]
