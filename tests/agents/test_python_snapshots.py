"""A user's objects resume exactly from a snapshot, or do not support snapshots."""

import ctypes
import json
import os
import pickle
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils import EzPickle

from rlwire.glue.errors import OptionError
from rlwire.glue.loop.events import Snapshot
from rlwire.glue.loop.plan import PlannedRun
from rlwire.glue.loop.snapshots import RunSnapshot
from support.cases import Agent, Walk
from support.fault_cases.components import ConstantAgent, CurriculumEnv, OneStepEnv
from support.plans import (
    execute_run,
    find_snapshot_indices,
    get_column,
    get_metric,
    get_opened,
    select_events,
)

pytestmark = pytest.mark.usefixtures("snapshot_every_step")

SCATTERED_STATE_SOURCE = '''
import collections, random
import gymnasium as gym, numpy as np

WORLD = {"wind": 0.0}
SENTINEL = object()
step_count = 0

class ScatteredAgent:
    """Keeps state in every location that Python allows."""
    visits = collections.Counter()

    def __init__(self, action_space, rng, log):
        self.space = action_space
        self.rng = rng
        self.log = log
        self.table = np.zeros((2, 3))
        self.row_view = self.table[1, ::-1]
        self.world = WORLD
        self.bound_method = self.select_action
        self.memory = collections.defaultdict(lambda: 0.5)
        self.private_rng = np.random.default_rng()

    def select_action(self, default=SENTINEL):
        assert default is SENTINEL and self.world is WORLD and self.bound_method.__self__ is self
        return self.space.sample()

    def start(self, observation):
        global step_count
        step_count += 1
        self.visits[observation] += 1
        self.row_view[0] += random.random() + np.random.randn()
        self.row_view[0] += self.rng.random() + self.private_rng.random()
        self.memory[observation] += self.table.sum()
        self.log("sum", self.memory[observation] + step_count + self.visits[0] + WORLD["wind"])
        return self.bound_method()

    def step(self, reward, observation):
        return self.start(observation)

    def end(self, reward):
        pass

class WindyEnv(gym.Env, gym.utils.EzPickle):
    observation_space = action_space = gym.spaces.Discrete(3)
    def __init__(self):
        gym.utils.EzPickle.__init__(self)
        self.episodes = 0
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        return 0, {}
    def step(self, action):
        WORLD["wind"] += np.random.rand()
        reward = WORLD["wind"] + self.episodes + action + self.action_space.sample()
        return action, reward, self.np_random.random() < 0.2, False, {}

def make_env():
    # The runs of the test share a process, so each one resets the module's variables.
    global step_count
    step_count = 0
    WORLD["wind"] = 0.0
    ScatteredAgent.visits.clear()
    return gym.wrappers.NormalizeReward(WindyEnv())
'''


def assert_resumes_exactly(agent, env, **settings):
    expected = execute_run(agent, env, episodes=30, **settings)
    events = execute_run(agent, env, episodes=30, snapshot_seconds=1e-9, **settings)
    indices = find_snapshot_indices(events)
    assert len(set(get_column(expected))) > 5
    for index in indices[1], indices[-5]:
        resumed = execute_run(agent, env, episodes=30, snapshot=events[index].data, **settings)
        actual = events[:index] + resumed
        assert get_column(actual) == get_column(expected)
        assert get_metric(actual, "sum") == get_metric(expected, "sum")


def take_first_snapshot(agent, env, **settings):
    events = execute_run(agent, env, snapshot_seconds=1e-9, **settings)
    return select_events(events, Snapshot)[0].data


def edit_agent_section(data, edit):
    """Return the snapshot `data`, with `edit(header, body)` as the body of the agent's section."""
    snapshot = RunSnapshot.decode(data)
    encoded_header, _, body = bytes(snapshot.sections["agent"]).partition(b"\n")
    header = json.loads(encoded_header)
    body = edit(header, body)
    section = json.dumps(header).encode() + b"\n" + body
    return replace(snapshot, sections={**snapshot.sections, "agent": section}).encode()


@pytest.mark.parametrize("served", [False, True])
def test_snapshot_restores_state_in_every_location(served):
    Path("scattered.py").write_text(SCATTERED_STATE_SOURCE)
    assert_resumes_exactly("scattered.py:ScatteredAgent", "scattered.py:make_env", served=served)


class SnapshotMethodsAgent(Agent):
    def __init__(self, rng):
        self.rng = rng
        self.episode_count = 0
        self.lock = threading.Lock()

    def start(self, observation):
        self.episode_count += 1
        return int(self.episode_count + np.random.randint(2) + self.rng.integers(2)) % 2

    def get_snapshot(self):
        return str(self.episode_count).encode()

    def set_snapshot(self, data):
        self.episode_count = int(data)


def test_snapshot_methods_need_not_save_generators():
    assert_resumes_exactly(SnapshotMethodsAgent, "gym:CartPole-v1", served=True)


def test_invalid_generator_state_is_rejected():
    def set_invalid_position(header, body):
        header["rngs"]["numpy"][2] = 10**6
        return body

    components = SnapshotMethodsAgent, "gym:CartPole-v1"
    data = edit_agent_section(take_first_snapshot(*components, episodes=3), set_invalid_position)
    with pytest.raises(OptionError, match="this is not a snapshot of SnapshotMethodsAgent"):
        execute_run(*components, episodes=3, snapshot=data)


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_served_code_does_not_unpickle_modified_snapshot():
    def replace_pickle(header, body):
        body = pickle.dumps(DirectoryCreator())
        header["pickle_size"] = len(body)
        return body

    settings = {"episodes": 3, "served": True}
    data = take_first_snapshot(ConstantAgent, CurriculumEnv, **settings)
    data = edit_agent_section(data, replace_pickle)
    with pytest.raises(OptionError, match="signed on this server's machine"):
        execute_run(ConstantAgent, CurriculumEnv, snapshot=data, **settings)
    assert not Path("unpickled").exists()


def test_served_code_rejects_snapshot_signed_with_another_key(monkeypatch, tmp_path):
    settings = {"episodes": 3, "served": True}
    data = take_first_snapshot(ConstantAgent, CurriculumEnv, **settings)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-machine"))
    with pytest.raises(OptionError, match="signed on this server's machine"):
        execute_run(ConstantAgent, CurriculumEnv, snapshot=data, **settings)


class Simulator(EzPickle):
    pass


class ResourceHandle:
    def __del__(self):
        pass


class UnguardedProxy:
    def __init__(self):
        self.inner = []

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize(
    ("create_attribute", "expected"),
    [
        (int, True),
        (threading.Lock, False),
        (Simulator, False),
        (ResourceHandle, False),
        (UnguardedProxy, False),
        pytest.param(lambda: ctypes.CDLL(None), False, id="library"),
    ],
)
def test_snapshots_are_supported_only_if_pickling_loses_nothing(create_attribute, expected):
    class HoldingEnv(Walk):
        def __init__(self):
            self.attribute = create_attribute()

    assert get_opened(execute_run(Agent, HoldingEnv, episodes=1)).snapshots == expected


def test_wrapped_gymnasium_environment_resumes_exactly():
    def make_env():
        return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))

    class AngleAgent(Agent):
        def start(self, observation):
            return int(observation[2] > 0)

    assert_resumes_exactly(AngleAgent, make_env)


class RandomStateEnv(OneStepEnv):
    def __init__(self):
        self.np_random = np.random.RandomState()

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def compute_reward(self, action):
        return self.np_random.randn()


class RandomStateEnvWithSnapshotMethods(RandomStateEnv):
    def get_snapshot(self):
        return b""

    def set_snapshot(self, data):
        pass


@pytest.mark.parametrize("env", [RandomStateEnv, RandomStateEnvWithSnapshotMethods])
def test_random_state_in_np_random_is_seeded_and_restored(env):
    assert_resumes_exactly(ConstantAgent, env)


def test_random_state_in_np_random_differs_between_runs():
    runs = [PlannedRun.from_seed(0, index) for index in range(2)]
    first, second = (
        execute_run(ConstantAgent, RandomStateEnv, run=run, episodes=1) for run in runs
    )
    assert get_column(first) != get_column(second)


class EvaluatedAgent(Agent):
    def set_learning(self, learning):
        pass


class OpenFileEnv(Walk):
    def __init__(self):
        self.file = open("steps", "a+", buffering=1)  # noqa: SIM115

    def step(self, action):
        self.file.write("x\n")
        return super().step(action)

    def close(self):
        self.file.close()


class TemporaryDirectoryEnv(Walk):
    def __init__(self):
        self.directory = tempfile.TemporaryDirectory()

    def step(self, action):
        Path(self.directory.name, "mesh").touch()
        return super().step(action)

    def close(self):
        self.directory.cleanup()


EVERY_EPISODE = {"episodes": 3, "evaluation_episodes": 1, "evaluate_every": 1}


def test_evaluation_preserves_open_file():
    events = execute_run(EvaluatedAgent, OpenFileEnv, **EVERY_EPISODE)
    assert get_column(events) == get_column(events, evaluation=True) == [-10] * 3
    assert Path("steps").read_text() == "x\n" * 60


def test_evaluation_preserves_temporary_directory():
    events = execute_run(EvaluatedAgent, TemporaryDirectoryEnv, **EVERY_EPISODE)
    assert get_column(events) == get_column(events, evaluation=True) == [-10] * 3


@pytest.mark.slow
def test_module_level_file_receives_writes_of_every_run(run):
    Path("notes.py").write_text(
        "from support.cases import Agent\n"
        "import numpy as np, os\n"
        "NOTES = open('notes.txt', 'a+')\n"
        "COUNT = np.memmap('count', 'u1', 'r+' if os.path.exists('count') else 'w+', shape=1)\n"
        "MASKED = np.ma.array([1, 2], mask=[0, 1])\n"
        "class NotesAgent(Agent):\n"
        "    def end(self, reward):\n"
        "        COUNT[0] += 1\n"
        "        print(COUNT[0], MASKED.sum(), file=NOTES, flush=True)\n"
    )
    run("notes.py:NotesAgent", Walk, runs=3, episodes=1)
    assert Path("notes.txt").read_text().splitlines() == ["1 1", "2 1", "3 1"]


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("not a number",)


class FailsToUnpickleEnv(Walk):
    def __init__(self):
        self.attribute = FailsToUnpickle()


def test_unpickling_failure_selects_fresh_evaluation():
    events = execute_run(EvaluatedAgent, FailsToUnpickleEnv, **EVERY_EPISODE)
    assert get_opened(events).evaluation == "fresh"
    assert get_column(events) == get_column(events, evaluation=True) == [-10] * 3


def test_snapshot_that_cannot_be_unpickled_is_rejected():
    data = take_first_snapshot(EvaluatedAgent, FailsToUnpickleEnv, **EVERY_EPISODE)
    with pytest.raises(OptionError, match=r"cannot resume from its snapshot.*cannot be unpickled"):
        execute_run(EvaluatedAgent, FailsToUnpickleEnv, snapshot=data, **EVERY_EPISODE)
