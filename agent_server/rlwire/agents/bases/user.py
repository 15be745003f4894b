"""A user's basis: a function of one observation, a class of such functions, or a `Basis`."""

from collections.abc import Callable
from typing import Any, override

import numpy as np
from pydantic import ConfigDict

from rlwire.agents.bases.basis import Basis, Features, Purpose
from rlwire.glue.arrays import Batch, Floats, Ints
from rlwire.glue.errors import OptionError, UserCodeError
from rlwire.glue.options import Options, OptionTexts, parse_options, validate
from rlwire.glue.user_code.constructor import UserConstructor
from rlwire.glue.user_code.loading import load_object, translate_user_errors
from rlwire.glue.user_code.resolution import find_code
from rlwire.glue.user_code.values import copy_space_with_rng

_SUPPLIED_PARAMETERS = ("observation_space",)
_NORM_SAMPLE_COUNT = 64


class UserOptions(Options):
    """The options of a user's class, which are the parameters of its constructor."""

    model_config = ConfigDict(extra="allow")


def parse_user_basis_options(spec: str, options: OptionTexts) -> Options:
    """Validate `options` for the basis at `spec`, such as `file.py:Name`. A function has none."""
    # The effective options include `basis_version`, and may be passed back to repeat a run.
    options = {name: text for name, text in options.items() if name != "basis_version"}
    if subclass := _load_basis_subclass(spec):
        model: type[Options] = getattr(subclass, "options_model", Options)
        return validate(model, parse_options(options), f"the basis {subclass.__name__}")
    return UserOptions(**parse_options(_load_constructor(spec).get_effective_options(options)))


def create_user_basis(spec: str, settings: Options, purpose: Purpose) -> Basis[Any]:
    """Instantiate the basis at `spec`, with `settings` from `parse_user_basis_options`."""
    subclass = _load_basis_subclass(spec)
    if not subclass:
        return CallableBasis(spec, settings, purpose)
    attributes = {"version": find_code(spec).version}
    validated_class = type(subclass.__name__, (_ValidationMixin, subclass), attributes)
    description = f"the basis {subclass.__name__}"
    with translate_user_errors(description):
        basis: Basis[Any] = validated_class(settings, purpose)
    basis.step_scales = _validate_step_scales(basis.step_scales, basis.width, description)
    return basis


class _ValidationMixin(Basis[Any]):
    """Checks the output of a user's subclass of `Basis`, since kernels do not check indices."""

    bind_step = Basis.bind_step  # A built-in superclass would bypass `fill`.

    @override
    def fill(self, lanes: Ints, observations: Batch, features: Features) -> None:
        description = f"the basis {type(self).__name__}"
        with translate_user_errors(description):
            super().fill(lanes, observations, features)  # type: ignore[safe-super]
        blocks = features.blocks[: len(lanes)]
        is_invalid = (blocks < 0) | (blocks >= self.blocks)
        if is_invalid.any():
            raise UserCodeError(
                f"{description} wrote the block index {blocks[is_invalid][0]}, expected 0 to "
                f"{self.blocks - 1:,}."
            )
        if not np.isfinite(features.values[: len(lanes)]).all():
            raise UserCodeError(f"{description} wrote NaN or infinity, expected finite features.")


class CallableBasis(Basis[Options]):
    """Wraps a user's callable. All lanes share one object, so it must be stateless."""

    def __init__(self, spec: str, settings: Options, purpose: Purpose) -> None:
        self._constructor = _load_constructor(spec)
        self.version = find_code(spec).version
        self._description = f"the basis {self._constructor.name}"
        super().__init__(settings, purpose)

    @override
    def set_up(self) -> None:
        constructor = self._constructor
        options = self.settings.format_values()
        layout = self.purpose.task.observations
        constructor.check_required_options(options)
        space = copy_space_with_rng(layout.space, np.random.default_rng(0))
        supplied = dict.fromkeys(constructor.supplied, layout.space)
        with translate_user_errors(self._description):
            self._function: Callable[[Any], Any] = constructor.target(
                **supplied, **constructor.convert_options(options)
            )
            if not callable(self._function):
                raise UserCodeError(f"{self._description} needs a method __call__(observation).")
            self._is_batched = bool(getattr(self._function, "batched", False))
            step_scales = getattr(self._function, "step_scales", 1.0)
            squared_norm = getattr(self._function, "squared_norm", None)
            if squared_norm is not None:
                squared_norm = float(squared_norm)
        if self._is_batched and len(layout.leaves) > 1:
            raise OptionError(
                f"{self._description} has batched=True, but an observation has "
                f"{len(layout.leaves)} arrays, expected 1."
            )

        # Seeded samples from the space give the number of features, and estimate their norm.
        self.width = 0
        samples = []
        for _ in range(_NORM_SAMPLE_COUNT if squared_norm is None else 1):
            (row,) = self._compute_rows(layout.stack([space.sample()], "an observation"))
            self.width = len(row)
            samples.append(row.copy())
        self.step_scales = _validate_step_scales(step_scales, self.width, self._description)
        if squared_norm is None:
            squared_norm = max(float((self.step_scales * row**2).sum()) for row in samples) or 1.0
        if not 0 < squared_norm < np.inf:
            raise UserCodeError(
                f"{self._description} has squared_norm={squared_norm}, expected a positive finite "
                "number."
            )
        self.squared_norm = squared_norm

    @override
    def fill(self, lanes: Ints, observations: Batch, features: Features) -> None:
        if len(lanes):
            features.values[: len(lanes), 0, : self.width] = self._compute_rows(observations)

    def _compute_rows(self, observations: Batch) -> Floats:
        layout = self.purpose.task.observations
        count = len(observations[0])
        with translate_user_errors(self._description):
            if self._is_batched:
                result = self._function(layout.leaves[0].values(observations[0]))
            else:  # Each result is copied, in case the function reuses one array.
                result = [np.array(self._function(value)) for value in layout.unstack(observations)]
        try:
            rows = np.asarray(result, float)
        except ValueError, TypeError:
            rows = np.empty(0)
        if rows.ndim != 2 or not rows.size or rows.shape != (count, self.width or rows.shape[1]):
            expected = f"{self.width:,} numbers" if self.width else "numbers"
            raise UserCodeError(
                f"{self._description} must return one flat list of {expected} for each "
                f"observation, but for {count} it returned {' '.join(repr(result).split()):.120}."
            )
        if not np.isfinite(rows).all():
            observation = layout.unstack(observations)[int(np.isfinite(rows).all(axis=1).argmin())]
            raise UserCodeError(
                f"{self._description} returned NaN or infinity for {observation!r:.120}, expected "
                "finite features."
            )
        return rows


def _validate_step_scales(step_scales: Any, width: int, description: str) -> Floats:
    try:
        scales = np.array(step_scales, float)
    except ValueError, TypeError:
        scales = np.array(np.nan)
    if scales.shape not in ((), (1,), (width,)) or not ((scales > 0) & (scales < np.inf)).all():
        raise UserCodeError(
            f"{description} has step_scales={' '.join(repr(step_scales).split()):.120}, expected "
            f"one positive number, or one for each of its {width:,} features."
        )
    return scales


def _load_basis_subclass(spec: str) -> type | None:
    target = load_object(spec)
    return target if isinstance(target, type) and issubclass(target, Basis) else None


def _load_constructor(spec: str) -> UserConstructor:
    target = load_object(spec)
    name = spec.rpartition(":")[2]
    if not callable(target):
        raise OptionError(
            f"the basis {name} has type {type(target).__name__}, expected a function or a class."
        )
    factory = target if isinstance(target, type) else lambda: target
    return UserConstructor(factory, name, _SUPPLIED_PARAMETERS)
