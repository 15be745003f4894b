"""The experiments in section 5 of the IBP-V paper, and the two-state example of its Figure 1."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlwire.agents.ibp.batch import batch_ibp
from rlwire.agents.ibp.options import Method
from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.experiment.api import run_study
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.exact import Chain, Objective, eta
from rlwire.glue.loop.plan import PlannedRun
from rlwire.glue.numerics.blas import limit_blas_threads
from rlwire.glue.process.child import count_cores

FEATURE_COUNTS = (200, 1_000)  # The numbers of raw features, M.
DISCOUNTS = (0.9, 0.99, 0.999)
STATE_COUNT = 500
BATCH_SAMPLE_COUNT = 5_000
ONLINE_STEP_COUNT = 25_000
FEATURE_PERIOD = 5_000  # The number of online steps between new refined features.
CHECKPOINT_COUNT = 50

_MAX_THREADS = 4
_BATCH_METHODS: dict[str, Method] = {"IBP-V": "v-bebf", "IBP-B": "bebf", "RFP": "random"}
# These apply the paper's step size to the binary features, without dividing them by √M.
_UNSCALED_AGENTS = {
    "literal IBP-V": {"use": "ibp-v", "variant": "paper", "alpha": 0.05},
    "literal TD": {"use": "td", "lambda": 0, "alpha": 0.05},
}


class Setting(NamedTuple):
    """One panel of the paper's Figures 2 and 3."""

    feature_count: int
    discount: float


# For each setting and method, the relative value error η, shaped (runs, points).
type EtaCurves = dict[Setting, dict[str, Floats]]


class OnlineResults(NamedTuple):
    """The curves of the online methods, and whether each run with unscaled features diverged."""

    curves: EtaCurves
    is_unscaled_run_diverged: Array


def compute_remaining_error(
    rewards: Array, discount: float, objective: Objective | Array, use_v_bebf: bool = False
) -> float:
    """Return ρ, the fraction of the error that remains after one feature, on a two-state cycle.

    Args:
        rewards: The reward in each of the two states.
        discount: The discount factor γ.
        objective: The name of the objective, or its matrix K.
        use_v_bebf: Add the exact V-BEBF instead of the BEBF.
    """
    chain = Chain([[0, 1], [1, 0]], rewards, discount, [1, 1])
    empty_basis = np.zeros((2, 0))
    build_feature = chain.v_bebf if use_v_bebf else chain.bebf
    feature = build_feature(empty_basis, objective)
    return chain.objective(feature, objective) / chain.objective(empty_basis, objective)


def run_online(output_directory: Path, run_count: int) -> OnlineResults:
    """Run the online methods, with a results directory in `output_directory` for each M."""
    curves: EtaCurves = {
        Setting(size, discount): {} for size in FEATURE_COUNTS for discount in DISCOUNTS
    }
    diverged_masks = []
    for feature_count in FEATURE_COUNTS:
        study = _build_online_study(feature_count, run_count)
        results_directory = output_directory / f"online-{feature_count}"
        results = run_study(study, out=results_directory, picture=False)
        eta_rows = results.metrics[results.metrics["name"] == "eta"]
        for config in results.configs:
            method = config.agent.label
            if method in _UNSCALED_AGENTS:
                outcomes = results.episodes["outcome"][results.episodes["config"] == config.config]
                diverged_masks.append(outcomes == "diverged")
                continue
            rows = eta_rows[eta_rows["config"] == config.config]
            etas = np.full((run_count, CHECKPOINT_COUNT + 1), np.inf)
            etas[rows["run"], rows["step"] * CHECKPOINT_COUNT // ONLINE_STEP_COUNT] = rows["value"]
            curves[Setting(feature_count, config.swept["environment.discount"])][method] = etas
    return OnlineResults(curves, np.concatenate(diverged_masks))


def run_batch(run_count: int) -> EtaCurves:
    """Run the batch methods. Run i has the chain, features and first samples of online run i."""
    runs = [PlannedRun.from_seed(0, index) for index in range(run_count)]
    states, rewards = _sample_trajectories(runs)
    with limit_blas_threads(), ThreadPoolExecutor(min(count_cores(), _MAX_THREADS)) as executor:
        run_curves = list(executor.map(_fit_run, runs, states, rewards))
    return {
        setting: {
            method: np.vstack([curves[setting][method] for curves in run_curves])
            for method in _BATCH_METHODS
        }
        for setting in run_curves[0]
    }


def _build_online_study(feature_count: int, run_count: int) -> dict[str, Any]:
    ibp: dict[str, Any] = {"use": "ibp-v", "variant": "paper"}
    methods: dict[str, dict[str, Any]] = {
        "IBP-V": ibp,
        "IBP-V-cor": ibp | {"corrected": True},
        "IBP-B": ibp | {"method": "bebf"},
        "IBP-V-sps": ibp | {"subset": feature_count // 2},
        "IBP-B-sps": ibp | {"method": "bebf", "subset": feature_count // 2},
        # A step size of 0.05 on features divided by √M is 0.05/M on the features themselves.
        "TD": {"use": "td", "lambda": 0, "alpha": 0.05 / feature_count},
        "TD, 5α": {"use": "td", "lambda": 0, "alpha": 0.25 / feature_count},
        **_UNSCALED_AGENTS,
    }
    agents = {}
    for method, method_options in methods.items():
        options = {"basis": "identity"} | method_options
        agents[method] = {"use": options.pop("use"), "options": options}
    environment = {
        "options": {"states": STATE_COUNT, "features": feature_count},
        "grid": {"discount": list(DISCOUNTS)},
    }
    return {
        "runs": run_count,
        "steps": ONLINE_STEP_COUNT,
        "checkpoints": CHECKPOINT_COUNT,
        "environments": {"random-chain": environment},
        "agents": agents,
    }


def _sample_trajectories(runs: list[PlannedRun]) -> tuple[Array, Floats]:
    """Return the states that each run visits, and the reward of each transition."""
    run_count = len(runs)
    lanes = np.arange(run_count, dtype=np.int32)
    actions = (np.zeros(run_count, np.int32),)
    states = np.zeros((run_count, BATCH_SAMPLE_COUNT + 1), int)
    rewards = np.zeros((run_count, BATCH_SAMPLE_COUNT + 1))
    with BuiltinEnvironmentFactory("random-chain").open(
        {"states": str(STATE_COUNT)},
        [run.environment_seed for run in runs],
        [run.dynamics_seed for run in runs],
    ) as environment:
        for step in range(BATCH_SAMPLE_COUNT + 1):
            timestep = environment.step(lanes, np.full(run_count, step == 0, np.uint8), actions)
            states[:, step] = timestep.observations[0]
            rewards[:, step] = timestep.rewards
    return states, rewards[:, 1:]


def _fit_run(run: PlannedRun, states: Array, rewards: Floats) -> EtaCurves:
    """Return η relative to LSTD on the same samples, so that it excludes the sampling error."""
    curves: EtaCurves = {}
    for feature_count in FEATURE_COUNTS:
        options = {"states": str(STATE_COUNT), "features": str(feature_count)}
        factory = BuiltinEnvironmentFactory("random-chain")
        with factory.open(options, [0], [run.dynamics_seed]) as environment:
            features = np.asfortranarray(environment.model(0).observations[0], float)
        for discount in DISCOUNTS:
            chain = Chain.from_samples(states[:-1], rewards, states[1:], discount, STATE_COUNT)
            lstd_values = chain.fixed_point_values(features)
            etas_by_method = {}
            for name, method in _BATCH_METHODS.items():
                stages = batch_ibp(chain, features, method, seed=run.agent_seed)
                etas = [eta(stage.values, lstd_values, chain.distribution) for stage in stages]
                etas_by_method[name] = np.array([1.0, *etas])
            curves[Setting(feature_count, discount)] = etas_by_method
    return curves
