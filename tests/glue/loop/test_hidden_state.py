"""Training rows do not depend on evaluation or interruption, wherever an environment has state."""

import random
from pathlib import Path

import numpy as np
import pytest

from rlwire.experiment import run_study
from support import ROOT, get_fault_case_spec
from support.hidden_state import LEVEL_SCALE, STATE_KINDS

AGENT = get_fault_case_spec("ConstantAgent")
ENV = f"{ROOT}/tests/support/hidden_state.py:make_env"
ALLOWED_OPTIONS = ("--allow", "kinds", "--allow", "episode_length", "--allow", "kill_marker")
EPISODE_COUNT = 9


def generate_cases(seed):
    """Yield a case for each mode, with each kind of state and one random combination of kinds."""
    rng = random.Random(seed)
    for mode in ("worker", "spawn", "server"):
        kinds = [*STATE_KINDS, "+".join(rng.sample(STATE_KINDS, 3))]
        episode_lengths = [rng.randint(2, 5) for _ in kinds]
        options = [
            {"kinds": kind, "episode_length": length}
            for kind, length in zip(kinds, episode_lengths, strict=True)
        ]
        schedules = [{"evaluate_every": rng.randint(2, 4)}, {"evaluate_steps": 7}]
        evaluations = [{"evaluate": rng.randint(1, 3), **schedule} for schedule in schedules]
        yield pytest.param(mode, options, evaluations, rng.randrange(1_000), id=mode)


def get_levels(rows):
    return set((rows["return"] // LEVEL_SCALE).tolist())


def select_config(rows, config):
    return rows[rows["config"] == config]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "options", "evaluations", "seed"), list(generate_cases(seed=24)))
def test_training_rows_are_independent_of_evaluation_and_interruption(
    shared, mode, options, evaluations, seed
):
    env = shared("env", ENV, *ALLOWED_OPTIONS) if mode == "server" else ENV

    def run_cases(name, option_tables, **settings):
        """One study holds all cases, so that its processes start once."""
        study = {
            "agents": {"agent": {"use": AGENT}},
            "environments": {"env": {"use": env, "together": option_tables}},
        }
        settings |= {"runs": 1, "episodes": EPISODE_COUNT, "seed": seed, "spawn": mode == "spawn"}
        return run_study(study, out=name, workers=1, picture=False, **settings)

    markers = [Path(f"kill-{index}").absolute() for index in range(len(options))]
    for marker in markers:
        marker.touch()
    killing_options = [
        table | {"kill_marker": str(marker)} for table, marker in zip(options, markers, strict=True)
    ]

    baseline = run_cases("baseline", options)
    evaluated = [
        run_cases(f"evaluated-{index}", options, **evaluation)
        for index, evaluation in enumerate(evaluations)
    ]
    index = seed % len(evaluations)
    interrupted = run_cases("killed", killing_options, snapshot_seconds=1e-6, **evaluations[index])

    assert not any(marker.exists() for marker in markers)
    np.testing.assert_array_equal(interrupted.episodes, baseline.episodes)
    np.testing.assert_array_equal(interrupted.evaluation, evaluated[index].evaluation)
    for results in evaluated:
        np.testing.assert_array_equal(results.episodes, baseline.episodes)
        for config in range(len(options)):
            training_levels = get_levels(select_config(baseline.episodes, config))
            evaluation_rows = select_config(results.evaluation, config)
            assert len(training_levels) == EPISODE_COUNT
            assert len(get_levels(evaluation_rows)) == len(evaluation_rows) > 2
            assert get_levels(evaluation_rows).isdisjoint(training_levels)
