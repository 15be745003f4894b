"""The built-in bases as a library, for use in any agent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlwire.agents.bases.basis import Basis, Purpose
from rlwire.agents.registry import BASES
from rlwire.glue.arrays import Floats, Ints
from rlwire.glue.errors import OptionError
from rlwire.glue.options import format_options, parse_options, validate
from rlwire.glue.spaces import Space
from rlwire.glue.task import Task


class StandaloneBasis:
    """A function from an observation to its features, as `make_basis` returns it.

    It can be pickled and copied, so an agent that holds one can take snapshots.

    Attributes:
        size: The number of features.
        step_scales: The factor by which the built-in learners multiply each feature's step size.
        options: The effective options, including the defaults that were chosen.
    """

    def __init__(self, basis: Basis[Any], is_frozen: bool = True) -> None:
        self._basis = basis
        self._layout = basis.purpose.task.observations
        self._is_frozen = is_frozen
        self._needs_observations = basis.adapts and not is_frozen
        self._lanes = np.zeros(1, np.int32)
        self._features = basis.new_features(1)
        self.size = basis.size
        block_scales = np.broadcast_to(basis.step_scales, basis.width)
        self.step_scales: Floats = np.tile(block_scales, basis.blocks)
        self.options = parse_options(basis.settings.format_values())

    def __repr__(self) -> str:
        return f"<{type(self._basis).__name__} basis with {self.size:,} features>"

    def __call__(self, observation: Any) -> Floats:
        """Return a new array with the `size` features of one observation."""
        self._require_scale()
        basis = self._basis
        basis.fill(self._lanes, self._layout.stack([observation], "observation"), self._features)
        blocks, values = self._features
        dense = np.zeros((basis.blocks, basis.width))
        dense[blocks[0]] = values[0, :, : basis.width]
        return dense.ravel()

    def compute_features(self, observations: Sequence[Any]) -> Floats:
        """Return a matrix with a row of features for each of `observations`."""
        self._require_scale()
        if not len(observations):
            return np.zeros((0, self.size))
        return self._basis.matrix(self._layout.stack(observations, "observation"))

    def observe(self, observation: Any) -> None:
        """Update the scale of the adaptive axes, if there are any, with a training observation."""
        if self._is_frozen:
            raise OptionError("the basis of a trained agent is frozen, so it cannot observe.")
        if self._basis.adapts:
            self._basis.observe(self._lanes, self._layout.stack([observation], "observation"))
        self._needs_observations = False

    @property
    def coefficients(self) -> Ints:
        """The vector c of each Fourier feature, with shape (size, axes). A sine's is negative."""
        coefficients: Ints | None = getattr(self._basis, "coefficients", None)
        if coefficients is None:
            raise AttributeError(f"only the fourier basis has coefficients, not {self!r}.")
        return coefficients

    def _require_scale(self) -> None:
        if self._needs_observations:
            raise OptionError(
                "this basis takes its scale from the observations, and has seen none. Call "
                "basis.observe(observation) on each training observation first, or set finite "
                "bounds for every axis if the basis has the option bounds."
            )


def make_basis(name: str, observation_space: Space, **options: Any) -> StandaloneBasis:
    """Create a built-in basis.

    Args:
        name: The name of the basis, such as "fourier" or "tiles".
        observation_space: The Gymnasium space of the observations.
        **options: The options of that basis, as `rlwire list NAME` shows them.

    Returns:
        A callable that maps an observation to a float64 vector of features.

    Raises:
        OptionError: If the name or an option is invalid, or the basis cannot read the space.

    Examples:
        >>> basis = make_basis("fourier", spaces.Box(0, 1, (2,)), order=1)
        >>> basis([0, 1]).round().tolist()
        [1.0, 1.0, -1.0, -1.0]
    """
    basis_class = BASES.load(name)
    if not isinstance(observation_space, spaces.Space):
        raise OptionError(
            f"observation_space is {observation_space!r:.80}, expected a Gymnasium space."
        )
    values = parse_options(format_options(options))  # This converts NumPy's arrays and numbers.
    settings = validate(basis_class.options_model, values, f"the {name} basis")
    basis = basis_class(settings, Purpose(Task(observation_space, spaces.Discrete(1))))
    if basis.wants_model or basis.wants_walks:
        raise OptionError(
            f"the {name} basis is built from an environment. Train a built-in agent with "
            f"basis={name} and --save-agents, and use load(DIR).load_agent().basis."
        )
    return StandaloneBasis(basis, is_frozen=False)
