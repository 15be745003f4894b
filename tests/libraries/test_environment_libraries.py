"""Environments from other libraries, compared with the same ones stepped directly."""

import dm_env
import gymnasium
import numpy as np
import pytest
from bsuite.environments.catch import Catch
from dm_env import specs

from rlwire.experiment import Stepper
from rlwire.glue.loop.events import OUTCOMES, Snapshot
from rlwire.glue.loop.plan import PlannedRun
from support.cases import Agent
from support.own_code import RandomActionAgent
from support.plans import execute_run, get_column

SEED = PlannedRun.from_seed(0, 0).environment_seed % 2**32
LIBRARY_IDS = ["MinAtar/Breakout-v1", "MiniGrid-Empty-5x5-v0", "LunarLander-v3"]


def test_dm_env_receives_run_seed():
    catch = Catch(seed=SEED)
    expected = []
    for _ in range(20):
        timestep = catch.reset()
        while not timestep.last():
            timestep = catch.step(1)
        expected.append(timestep.reward)
    assert (
        get_column(execute_run(Agent, "bsuite.environments.catch:Catch", episodes=20)) == expected
    )


def test_bsuite_id_is_repeatable_without_seed_parameter():
    flags = {"episodes": 20, "environment_options": {"bsuite_id": "catch_noise/0"}}
    runs = [
        get_column(
            execute_run(Agent, "bsuite:load_from_id", run=PlannedRun.from_seed(0, index), **flags)
        )
        for index in (0, 1, 0)
    ]
    assert runs[0] == runs[2] != runs[1]


@pytest.mark.parametrize(
    ("create_last_step", "outcome"),
    [(dm_env.termination, "terminated"), (dm_env.truncation, "truncated")],
)
def test_dm_env_discount_determines_outcome(create_last_step, outcome):
    class NestedSpecEnv(dm_env.Environment):
        def observation_spec(self):
            return {"arm": specs.Array((2,), np.float32), "count": specs.Array((), np.int64)}

        def action_spec(self):
            return specs.BoundedArray((1,), np.float64, -1, 1)

        def reset(self):
            return dm_env.restart({"arm": np.zeros(2), "count": 0})

        def step(self, action):
            return create_last_step(2.0, self.reset().observation)

    events = execute_run(RandomActionAgent, NestedSpecEnv, episodes=1)
    assert get_column(events) == [2]
    assert get_column(events, "outcome") == [OUTCOMES.index(outcome)]


@pytest.mark.parametrize("env_id", LIBRARY_IDS)
def test_library_env_resumes_from_snapshot(env_id, snapshot_every_step):
    events = execute_run(RandomActionAgent, f"gym:{env_id}", episodes=8, snapshot_seconds=1e-9)
    snapshot_index = [index for index, event in enumerate(events) if isinstance(event, Snapshot)][2]
    remainder = execute_run(
        RandomActionAgent, f"gym:{env_id}", episodes=8, snapshot=events[snapshot_index].data
    )
    for name in ("return", "steps"):
        assert get_column(events[:snapshot_index] + remainder, name) == get_column(events, name)


@pytest.mark.parametrize("env_id", LIBRARY_IDS)
def test_library_env_renders_frame(env_id):
    with Stepper("random", f"gym:{env_id}") as stepper:
        stepper.start()
        assert stepper.frame().std() > 0


@pytest.mark.slow
def test_served_minigrid_mission_is_text(shared):
    env_id = "MiniGrid-Fetch-5x5-N2-v0"
    with Stepper(RandomActionAgent, shared("env", f"gym:{env_id}")) as stepper:
        observation, _ = stepper.start()
    seed = PlannedRun.from_seed(0, 0).environment_seed
    expected, _ = gymnasium.make(f"minigrid:{env_id}").reset(seed=seed)
    assert observation["mission"] == expected["mission"]
    assert np.array_equal(observation["image"], expected["image"])


def test_evaluation_of_wrapped_box2d_env_leaves_training_unchanged():
    def make_env():
        return gymnasium.wrappers.NormalizeReward(gymnasium.make("LunarLander-v3"))

    evaluated = execute_run(
        RandomActionAgent, make_env, episodes=4, evaluation_episodes=1, evaluate_every=1
    )
    assert get_column(evaluated) == get_column(execute_run(RandomActionAgent, make_env, episodes=4))
