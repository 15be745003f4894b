"""`open_separate` opens a session that shares no process state with any other."""

import os
import threading
from contextlib import closing

import gymnasium
import numpy as np
import pytest

from rlwire.envs.gymnasium.factory import GymEnvironmentFactory
from rlwire.glue.errors import UnsupportedError, UserCodeError
from support import wait_until
from support.processes import has_exited


def make_counter_env():
    step_counts = [0]

    class CounterEnv(gymnasium.Env):
        observation_space = gymnasium.spaces.Discrete(1)
        action_space = gymnasium.spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            if action == 1:
                raise RuntimeError("the solver diverged")
            if action == 2:
                os._exit(3)
            step_counts[0] += 1
            return 0, step_counts[0], True, False, {}

        def message(self, text):
            return str(os.getpid())

    return CounterEnv


@pytest.fixture(scope="module")
def factory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("separate"))
        factory = GymEnvironmentFactory("script:CounterEnv", make_counter_env())
    with closing(factory):
        yield factory


def run_episode(session, action=0):
    """Run one episode of one step, and return its reward."""
    lanes = np.zeros(1, np.int32)
    actions = (np.full(1, action, np.int32),)
    session.step(lanes, np.ones(1, np.uint8), actions)
    return session.step(lanes, np.zeros(1, np.uint8), actions).rewards[0]


def test_separate_sessions_share_no_state(factory):
    with factory.open({}, [0], [0]) as session:
        assert run_episode(session) == 1
        for _ in range(2):
            with factory.open_separate({}, [0], [0]) as separate_session:
                assert [run_episode(separate_session) for _ in range(2)] == [1, 2]
        assert run_episode(session) == 2


def test_process_exits_when_session_closes(factory):
    with factory.open_separate({}, [0], [0]) as session:
        pid = int(session.message(0, ""))
    assert pid != os.getpid()
    wait_until(lambda: has_exited(pid))


@pytest.mark.parametrize(("action", "message"), [(1, "solver diverged"), (2, "status 3")])
def test_failure_raises_user_code_error(factory, action, message):
    with (
        factory.open_separate({}, [0], [0]) as session,
        pytest.raises(UserCodeError, match=message),
    ):
        run_episode(session, action)


def test_unpicklable_code_raises_unsupported_error():
    lock = threading.Lock()
    factory = GymEnvironmentFactory("script:make", lambda: lock and gymnasium.make("CartPole-v1"))
    with pytest.raises(UnsupportedError, match="cannot be pickled"):
        factory.open_separate({}, [0], [0])
