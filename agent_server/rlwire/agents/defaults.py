"""Every heuristic that chooses an option which the user left unset.

The constants are empirical: `benchmarks/default_quality.py` and `benchmarks/fitted_q_quality.py`
measure what they learn. A default that is the same for every task is in its option's declaration.

A `get_*_defaults` function returns values by field name. `set_defaults` applies only those whose
option is unset. A parameter named `specified` holds the validated options, with None if unset.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces

from rlwire.glue.arrays import Floats
from rlwire.glue.errors import OptionError
from rlwire.glue.limits import MIB
from rlwire.glue.task import Task

OptionValues = Mapping[str, Any]
AxisValues = int | tuple[int, ...]  # One value for all axes, or one for each.


class BasisInfo(Protocol):
    """The attributes of a `Basis` that a learner's defaults depend on."""

    settings: Any
    blocks: int
    width: int
    active: int
    squared_norm: float
    unknown_norm: str


# The choice of a basis.

_MAX_TABLE_STATES = 2**16  # With several axes and more states than this, few are visited twice.
_MAX_FOURIER_AXES = 8  # With more, the pairs of axes alone need over 1,000 Fourier features.
_MAX_OBSERVED_AXES = 1_024


def select_basis(task: Task) -> str:
    """Return the name of the default basis for `task`."""
    leaves = task.observations.leaves
    value_counts: list[float] = []
    for leaf in leaves:
        if leaf.counts is None:
            return "fourier"
        value_counts += map(float, leaf.counts[:64])
    if len(value_counts) == 1 or math.prod(value_counts) <= _MAX_TABLE_STATES:
        return "tabular"
    is_binary = all(isinstance(leaf.space, spaces.MultiBinary) for leaf in leaves)
    return "identity" if is_binary else "fourier"


def select_td_basis(task: Task) -> str:
    """Return the basis of `td` and `ibp-v`. η treats binary observations as features."""
    is_binary = isinstance(task.observation_space, spaces.MultiBinary)
    return "identity" if is_binary else select_basis(task)


def select_sarsa_basis(task: Task, specified: OptionValues, basis_options: OptionValues) -> str:
    """Return the basis of the Sarsa family. Textbook options keep that of `select_basis`."""
    name = select_basis(task)
    has_many_axes = _MAX_FOURIER_AXES < _count_axes(task) <= _MAX_OBSERVED_AXES
    if name == "tabular" or not has_many_axes or basis_options or not _counts_visits(specified):
        return name
    return "observed"


def select_fitted_q_basis(task: Task) -> str:
    """Return the basis of `fitted-q`."""
    return "tabular" if select_basis(task) == "tabular" else "observed"


def get_control_basis_defaults(
    basis_name: str, specified: OptionValues, task: Task, allow_complete_series: bool = False
) -> OptionValues:
    """Return basis options that suit a control learner. Setting `order` selects the textbook basis.

    Args:
        basis_name: The basis's name.
        specified: The basis's options.
        task: The task.
        allow_complete_series: Whether to use the complete Fourier series on one or two axes.
    """
    is_continuous = any(leaf.dtype.kind == "f" for leaf in task.observations.leaves)
    is_coupled = basis_name in ("fourier", "rbf", "polynomial", "tiles")
    if not (is_continuous and is_coupled) or specified["order"] is not None:
        return {}
    if allow_complete_series and basis_name == "fourier" and _count_axes(task) <= 2:
        return {"bounds": "auto", "series": "complete"}
    return {"bounds": "auto"}


def get_fitted_q_basis_defaults(basis_name: str, action_count: int) -> OptionValues:
    """Return fewer frequencies for more than 16 actions, each of which has a Gram matrix."""
    if basis_name not in ("observed", "random-fourier") or action_count <= 16:
        return {}
    return {"frequencies": int(math.sqrt(16 / action_count) * RANDOM_FOURIER_FREQUENCIES)}


# The options of each basis.

RANDOM_FOURIER_FREQUENCIES = 256
_MAX_INDEX_FEATURES = 256  # For an observation that is a single discrete axis.


def select_observed_frequencies(axis_count: int) -> int:
    """Return the default `frequencies` of `observed`, with at least one feature for each axis."""
    if axis_count > _MAX_OBSERVED_AXES:
        return RANDOM_FOURIER_FREQUENCIES
    return max(RANDOM_FOURIER_FREQUENCIES, axis_count // 2 + 1)


class SizeBudget(NamedTuple):
    """The limits within which `order` and `coupling` are chosen, in numbers of features."""

    candidate_orders: tuple[int, ...]  # In order of preference.
    max_fully_coupled_size: int  # The first order that fits in this is chosen, or else the last.
    max_size: int  # Limits `coupling`.


FOURIER_BUDGET = SizeBudget((9, 5, 4), 80, 512)
COMPLETE_FOURIER_BUDGET = SizeBudget((8, 4), 300, 512)
POLYNOMIAL_BUDGET = SizeBudget((7, 5, 4), 80, 512)
RBF_BUDGET = SizeBudget((9, 5), 512, 1_296)
TILES_BUDGET = SizeBudget((8, 6, 4), 20_000, 20_000)

CouplingLimit = int | Literal["full"]  # The maximum number of axes in one feature.


def select_order(
    value_counts: Floats,
    is_discrete: bool,
    budget: SizeBudget,
    count_features: Callable[[AxisValues], float],
) -> AxisValues:
    """Return the default `order`.

    Args:
        value_counts: The number of values on each axis, or infinity if it is continuous.
        is_discrete: Whether the observation space is discrete.
        budget: The basis's limits.
        count_features: Returns the size of the fully coupled basis of an order.
    """
    if len(value_counts) == 1 and is_discrete:  # Adjacent indices may have unrelated values.
        return int(min(value_counts[0], _MAX_INDEX_FEATURES)) - 1
    for candidate in budget.candidate_orders:
        # On an axis with n values, orders above n − 1 are redundant.
        order = _collapse_equal_values(np.minimum(value_counts - 1, candidate))
        if count_features(order) <= budget.max_fully_coupled_size:
            break
    return order


def select_coupling(
    budget: SizeBudget, count_features: Callable[[CouplingLimit], float]
) -> CouplingLimit:
    """Return the default `coupling`, given the size of the basis for each coupling."""
    coupling = find_max_coupling(budget.max_size, count_features)
    if coupling == 1 and count_features(2) <= 8 * budget.max_size:
        return 2  # Few tasks can be learned without any coupling.
    return coupling


def find_max_coupling(
    max_size: float, count_features: Callable[[CouplingLimit], float]
) -> CouplingLimit:
    """Return the largest coupling with at most `max_size` features, or 1 if there is none."""
    if count_features("full") <= max_size:
        return "full"
    max_axes = 1
    while count_features(max_axes + 1) <= max_size:
        max_axes += 1
    return max_axes


def select_fourier_series(has_order: bool, value_counts: Floats) -> str:
    """Return the default `series`.

    With sines, an update changes the value of its own state the most. With cosines alone it may
    change values near the bounds by more, which can trap a greedy learner permanently. On binary
    inputs every sine is zero.
    """
    return "cosine" if has_order or value_counts.max() <= 2 else "full"


def select_polynomial_family(has_order: bool) -> str:
    """Return the default `family`."""
    return "power" if has_order else "chebyshev"


def select_rbf_width(has_order: bool) -> float:
    """Return the default `width`. Wide Gaussians generalize across walls, and trap greedy runs."""
    return 1.0 if has_order else 0.75


def select_table_bins(value_counts: Floats, is_enumerable: np.ndarray) -> AxisValues:
    """Return a bin for each value of an enumerable axis, and about 2,000 cells over the others."""
    binned_axis_count = max(int(np.sum(~is_enumerable)), 1)
    bin_count = min(max(int(2_000 ** (1 / binned_axis_count)), 2), 20)
    return _collapse_equal_values(np.where(is_enumerable, value_counts, bin_count))


def select_pvf_feature_count(value_counts: Floats, is_discrete: bool) -> int:
    """Return the default number of eigenvectors."""
    state_count = math.prod(value_counts.tolist())
    return int(min(64 if len(value_counts) <= 2 or is_discrete else 256, state_count))


def select_pvf_node_count(axis_count: int, is_finite: bool, feature_count: int) -> int:
    """Return the default maximum number of nodes in the graph."""
    if is_finite:
        return max(2_000, feature_count)
    return max(500 if axis_count <= 2 else 1_400, feature_count)


def get_pvf_walk_defaults(specified: OptionValues, task: Task) -> OptionValues:
    """Return the options of the random walks. High-dimensional observations get fewer steps."""
    exploring_starts = _get_effective(specified, "exploring_starts", task.exploring_starts)
    total_steps = min(50_000, 2_000_000 // _count_axes(task))
    walk_steps = min(20 if exploring_starts else 500, task.step_limit or total_steps, total_steps)
    return {
        "exploring_starts": exploring_starts,
        "neighbours": 30,
        "walk_steps": walk_steps,
        "hold": 1.0 if exploring_starts else 5.0,
        "walks": max(total_steps // _get_effective(specified, "walk_steps", walk_steps), 1),
    }


# Options that several learners have.

FALLBACK_GAMMA = 0.99  # For tasks whose undiscounted values may be unbounded.

# With epsilon=adaptive, a run has stalled after this many steps with no terminal state. On each
# step it may then start to repeat a random action.
STALL_STEPS = 1_000
STALL_EPSILON = 0.05
MAX_ACTION_REPEATS = 20


def select_action_bins(continuous_axis_count: int) -> int | None:
    """Return the number of grid points on each continuous action axis, or None without any."""
    if not continuous_axis_count:
        return None
    return 5 if continuous_axis_count == 1 else 3


def select_control_gamma(task: Task) -> float | Literal["adaptive"]:
    """Return the default `gamma` of `sarsa`, and of `ibp-v` in control."""
    if task.discount == 1 and not task.continuing:
        return "adaptive"
    return select_prediction_gamma(task)


def select_prediction_gamma(task: Task) -> float:
    """Return the default `gamma` of `td`, and of `ibp-v` in prediction."""
    return FALLBACK_GAMMA if task.continuing and task.discount == 1 else task.discount


# sarsa, expected-sarsa and q-learning.

# The constants of `sarsa/visits.py`.
MAX_HORIZON = 200.0
OPTIMISM_HORIZONS = 3.0
RETRY_RATE = 3.0
TABLE_STEP_HORIZONS = 3.0

_TABLE_TRACE_DECAY = 0.5  # Longer traces erode the optimism of states whose successors are untried.


def get_sarsa_defaults(specified: OptionValues, task: Task, basis: BasisInfo) -> OptionValues:
    """Return the defaults of the Sarsa family. Setting `alpha` selects the textbook rule."""
    is_textbook = specified["alpha"] is not None
    is_dense = basis.blocks == 1
    is_observed = specified["basis"] == "observed"
    is_complete_series = getattr(basis.settings, "series", None) == "complete"
    trace_decay: float | str
    if is_observed:
        trace_decay = "adaptive"
    elif _has_few_states(task, basis):
        trace_decay = _TABLE_TRACE_DECAY
    elif is_textbook or not is_dense:
        trace_decay = 0.9
    else:
        trace_decay = 0.7 if is_complete_series else 0.8
    defaults: dict[str, Any] = {
        "gamma": select_control_gamma(task),
        "epsilon": "adaptive",
        "optimism": 0.0 if isinstance(specified["epsilon"], float) else 1.0,
        "visit_counts": _counts_visits(specified),
        "trace_decay": trace_decay,
        "sharing": 1.0 if is_complete_series and not is_textbook else 0.0,
        "schedule": "linear",
        "alpha_end": 0.0,
    }
    if is_textbook:
        return defaults

    effective = {name: _get_effective(specified, name, defaults.get(name)) for name in specified}
    alpha = _select_sarsa_alpha(effective, basis, is_complete_series)
    defaults["alpha"] = _round_default(alpha)
    has_schedule = is_dense and not is_observed  # A table needs its own step sizes.
    if has_schedule and not specified["epsilon_steps"] and specified["schedule"] != "linear":
        # With dense features, each update changes the policy everywhere. A decreasing step size
        # lets it converge, and a nonzero final value lets it track a nonstationary task.
        defaults["schedule"] = "harmonic"
        defaults["alpha_steps"] = 5_000
        defaults["alpha_end"] = _round_default(alpha / 8)
    return defaults


def resolve_trace_decays(trace_decay: Any) -> dict[str, float]:
    """Return λ for a lane whose basis is a table, and for one whose basis is not."""
    if trace_decay == "adaptive":
        return {"table_trace_decay": _TABLE_TRACE_DECAY, "trace_decay": 0.95}
    return {"table_trace_decay": trace_decay, "trace_decay": trace_decay}


def select_sarsa_adaptive_epsilon(task: Task, basis: BasisInfo) -> float:
    """Return the value of epsilon=adaptive after the first positive reward."""
    return 0.01 if _has_few_states(task, basis) else 0.05


def _select_sarsa_alpha(
    effective: OptionValues, basis: BasisInfo, is_complete_series: bool
) -> float:
    error_fraction = 0.7 if is_complete_series else 0.5
    if _is_table(basis) and not effective["visit_counts"]:
        error_fraction = 0.3
    if effective["traces"] == "accumulating":  # The trace can grow to 1 / (1 − γλ).
        gamma = FALLBACK_GAMMA if effective["gamma"] == "adaptive" else effective["gamma"]
        trace_decay = resolve_trace_decays(effective["trace_decay"])["trace_decay"]
        error_fraction *= min(max(3 * (1 - gamma * trace_decay), 0.03), 1)
    return float(_compute_step_size(error_fraction, basis) / (1 + effective["sharing"]))


def _counts_visits(specified: OptionValues) -> bool:
    is_textbook = specified["alpha"] is not None or isinstance(specified["epsilon"], float)
    return bool(_get_effective(specified, "visit_counts", not is_textbook))


def _has_few_states(task: Task, basis: BasisInfo) -> bool:
    return _is_table(basis) or select_basis(task) == "tabular"


# td and ibp-v.

IBP_COVERAGE = 5.0
IBP_ONLINE_COLUMNS = 10
IBP_ADAPTIVE_EPSILON = 0.1
_LEAST_SQUARES_ALPHA = 0.5


class _IbpPreset(NamedTuple):
    error_fraction: float
    primary_alpha: float
    period: int
    trace_decay: float


_IBP_PAPER = _IbpPreset(0.05, 0.05, 5_000, 0.0)
_IBP_PREDICTION = _IbpPreset(0.1, 0.01, 1_000, 0.0)
_IBP_EPISODIC_CONTROL = _IbpPreset(0.2, 0.002, 500, 0.9)
# Without terminal states, long traces are noisy.
_IBP_CONTINUING_CONTROL = _IbpPreset(0.2, 0.02, 500, 0.5)


def get_td_defaults(specified: OptionValues, task: Task, basis: BasisInfo) -> OptionValues:
    """Return the defaults of `td`."""
    return {
        "gamma": select_prediction_gamma(task),
        "alpha": specified["alpha"] or _select_td_alpha(specified["learner"], 0.05, basis),
        "trace_decay": 0.8 if specified["learner"] == "td" else 0.0,
    }


def get_online_ibp_defaults(
    specified: OptionValues, task: Task, basis: BasisInfo, is_control: bool
) -> OptionValues:
    """Return the defaults of `ibp-v` with mode=online. `is_control` means several actions."""
    is_stable = specified["variant"] == "stable"
    if not is_stable:
        preset = _IBP_PAPER
    elif is_control:
        preset = _IBP_CONTINUING_CONTROL if task.continuing else _IBP_EPISODIC_CONTROL
    else:
        preset = _IBP_PREDICTION
    rule = specified["learner"]
    primary_rule = specified["primary_learner"] or rule
    return {
        "gamma": select_control_gamma(task) if is_control else select_prediction_gamma(task),
        "alpha": specified["alpha"] or _select_td_alpha(rule, preset.error_fraction, basis),
        "columns": IBP_ONLINE_COLUMNS,
        "subset": basis.blocks * basis.width,
        # iLSTD's sums are reset for each new column, and need more steps to converge.
        "period": 5_000 if "ilstd" in (rule, primary_rule) else preset.period,
        "corrected": is_stable,
        "trace_decay": preset.trace_decay,
        "primary_learner": primary_rule,
        "primary_alpha": _LEAST_SQUARES_ALPHA if primary_rule == "ilstd" else preset.primary_alpha,
        "epsilon": "adaptive" if is_control else 0.0,
    }


def select_batch_ibp_size(feature_count: int, coverage: float = IBP_COVERAGE) -> int:
    """Return N = B = √(cM), which leaves only a fraction exp(−c) of the M raw features unused."""
    return min(max(int(math.sqrt(coverage * feature_count)), 1), feature_count)


def _select_td_alpha(rule: str, error_fraction: float, basis: BasisInfo) -> float:
    if rule.endswith("lstd"):
        return _LEAST_SQUARES_ALPHA
    return _round_default(_compute_step_size(error_fraction, basis))


# fitted-q.

ADAPTIVE_ERROR_CLIP = 2.25
MIN_STANDARDIZED_DEVIATION = 0.4  # Below this on any axis, the `observed` basis is rescaled.
MIN_REPLAY_ROWS = 1_024
_MAX_REPLAY_ROWS = 40_000
_MAX_REPLAY_BYTES = 160 * MIB


def get_fitted_q_defaults(task: Task, basis: BasisInfo, row_bytes: int) -> OptionValues:
    """Return the defaults of `fitted-q`, whose replay memory takes `row_bytes` for a timestep."""
    memory = min(max(_MAX_REPLAY_BYTES // row_bytes, MIN_REPLAY_ROWS), _MAX_REPLAY_ROWS)
    gamma = task.discount if task.discount < 1 else FALLBACK_GAMMA
    if _is_table(basis):  # A table has no approximation error, so this is plain value iteration.
        return {
            "gamma": gamma,
            "memory": memory,
            "trace_decay": 0.0,
            "margin": 0.0,
            "error_clip": 0.0,
            "ridge": 0.001,
            "period": 50,
            "keep": "latest",
        }
    # Approximation error grows with the number of axes, and acts as noise in the targets.
    min_ridge = 1.0 if basis.active > 1 else 0.02  # Each tile has few samples.
    ridge = min(max(1.2 * (_count_axes(task) / 4) ** 6, min_ridge), 6)
    return {
        "gamma": gamma,
        "memory": memory,
        "trace_decay": 0.75,
        "margin": 2.0,
        "error_clip": "adaptive",
        "ridge": _round_default(ridge),
        "period": 300,
        "keep": "latest" if task.continuing else "best",
    }


def _compute_step_size(error_fraction: float, basis: BasisInfo) -> float:
    """Return the α with which one update removes at most `error_fraction` of its TD error."""
    if basis.unknown_norm:
        raise OptionError(f"cannot choose a step size, because {basis.unknown_norm}. Set alpha.")
    return error_fraction / basis.squared_norm


def _round_default(value: float) -> float:
    """Round to three significant digits, so that typing the displayed value repeats the run."""
    return float(f"{value:.3g}")


def _get_effective(specified: OptionValues, name: str, default: Any) -> Any:
    return default if specified[name] is None else specified[name]


def _is_table(basis: BasisInfo) -> bool:
    return basis.width == basis.active == 1


def _count_axes(task: Task) -> int:
    return sum(leaf.size for leaf in task.observations.leaves)


def _collapse_equal_values(axis_values: Floats) -> AxisValues:
    integers: list[int] = axis_values.astype(int).tolist()
    return integers[0] if len(set(integers)) == 1 else tuple(integers)
