"""`RemoteEnv` and `RemoteVectorEnv`, compared with Gymnasium's own environments."""

import copy
import gc
import socket
import subprocess
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlwire.envs.gymnasium.factory import GymEnvironmentFactory
from rlwire.envs.registry import ENVIRONMENTS
from rlwire.glue.errors import LimitError, OptionError, ProtocolError
from rlwire.gym import RemoteEnv, RemoteVectorEnv
from support.gym_client_envs import RICH_INFO_ENV_SPEC, ReusedInfoArrayEnv, RichInfoEnv
from support.own_code import Corridor, get_example_spec

BUILTIN_IDS = [
    env_id
    for env_id in gymnasium.registry
    if env_id.startswith("rlwire/") and "Remote" not in env_id
]
MOUNTAIN_CAR_ID = "rlwire/MountainCar-v0"


@pytest.fixture
def cart_pole_address(shared):
    return shared("env", "gym:CartPole-v1")


@pytest.fixture
def rich_info_address(shared):
    return shared("env", RICH_INFO_ENV_SPEC, "--allow=barrier_port")


def assert_same_trajectory(client, reference, seed, step_count):
    """Step both with the same actions, and reset whatever ends and has no autoreset."""
    is_vector = hasattr(client, "num_envs")
    np.testing.assert_equal(client.reset(seed=seed), reference.reset(seed=seed))
    reference.action_space.seed(0)
    episode_count = 0
    for _ in range(step_count):
        action = reference.action_space.sample()
        actual = client.step(action)
        expected = reference.step(action)
        for *_, info in (actual, expected):
            if "final_obs" in info:  # NumPy cannot compare object arrays that hold arrays.
                info["final_obs"] = list(info["final_obs"])
        np.testing.assert_equal(actual, expected)
        _, _, terminated, truncated, _ = actual
        ended = terminated | truncated
        episode_count += np.sum(ended)
        if np.any(ended) and not is_vector:
            np.testing.assert_equal(client.reset(), reference.reset())
        elif np.any(ended) and client.autoreset_mode is AutoresetMode.DISABLED:
            np.testing.assert_equal(
                client.reset(options={"reset_mask": ended}),
                reference.reset(options={"reset_mask": ended}),
            )
    assert episode_count >= 2


def test_served_env_passes_check_env(cart_pole_address):
    env = gymnasium.make("rlwire/Remote-v0", env=cart_pole_address)
    with env, warnings.catch_warnings(record=True, action="always") as caught:
        check_env(env.unwrapped)
    messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert all("infinity" in message for message in messages)


@pytest.mark.parametrize("env_id", BUILTIN_IDS)
def test_builtin_id_passes_check_env(env_id):
    with gymnasium.make(env_id) as env:
        check_env(env.unwrapped)
        assert (env.spec.max_episode_steps or 0) == env.unwrapped.task.step_limit


def test_every_builtin_environment_is_registered():
    assert {gymnasium.spec(env_id).kwargs["env"] for env_id in BUILTIN_IDS} == set(ENVIRONMENTS)


@pytest.mark.parametrize("seed", [0, 2**53 - 1])
def test_served_env_matches_local_env(cart_pole_address, seed):
    with RemoteEnv(cart_pole_address) as env:
        assert_same_trajectory(env, gymnasium.make("CartPole-v1"), seed, 200)


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_in_process_client_matches_local_env(env_id):
    with RemoteEnv(f"gym:{env_id}") as env:
        assert_same_trajectory(env, gymnasium.make(env_id), 5, 410)


def test_served_frame_matches_local_frame(cart_pole_address):
    with (
        gymnasium.make("CartPole-v1", render_mode="rgb_array") as reference,
        RemoteEnv(cart_pole_address, render_mode="rgb_array") as client,
    ):
        for env in (client, reference):
            env.reset(seed=1)
            env.step(1)
        assert np.array_equal(client.render(), reference.render())


def make_local_corridors(count, mode):
    def make_corridor():
        # A Corridor overwrites its observation, which `SyncVectorEnv` does not expect.
        return gymnasium.wrappers.TransformObservation(Corridor(noisy=True), np.copy, None)

    return SyncVectorEnv([make_corridor] * count, autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_client_matches_sync_vector_env(cart_pole_address, mode):
    reference = SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 4, autoreset_mode=mode)
    with RemoteVectorEnv(cart_pole_address, 4, autoreset_mode=mode) as envs:
        assert envs.observation_space == reference.observation_space
        assert envs.action_space == reference.action_space
        assert_same_trajectory(envs, reference, 3, 60)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_client_with_seed_list_matches_sync_vector_env(shared, mode):
    address = shared("env", get_example_spec("Corridor"), "--allow=fail_at", "--allow=noisy")
    with RemoteVectorEnv(address, 4, autoreset_mode=mode, noisy=True) as envs:
        assert_same_trajectory(envs, make_local_corridors(4, mode), [9, 2, 4, 1], 30)


@pytest.mark.parametrize(("num_envs", "num_sessions"), [(1, 1), (2, 1), (2, 2)])
def test_final_info_is_copied_before_same_step_reset(num_envs, num_sessions):
    mode = AutoresetMode.SAME_STEP
    with RemoteVectorEnv(
        ReusedInfoArrayEnv, num_envs, num_sessions=num_sessions, autoreset_mode=mode
    ) as envs:
        envs.reset()
        envs.step([0] * num_envs)
        *_, info = envs.step([0] * num_envs)
    assert info["final_info"]["step_count"].tolist() == [[2]] * num_envs
    assert info["step_count"].tolist() == [[0]] * num_envs


@pytest.fixture
def _limit_to_three_sessions_of_two_lanes(monkeypatch):
    describe = GymEnvironmentFactory.describe
    monkeypatch.setattr(
        GymEnvironmentFactory,
        "describe",
        lambda self: replace(describe(self), max_lanes=2, max_sessions=3),
    )


@pytest.mark.usefixtures("_limit_to_three_sessions_of_two_lanes")
class TestSharding:
    @pytest.mark.parametrize("mode", AutoresetMode)
    def test_sharded_lanes_match_sync_vector_env(self, mode):
        with RemoteVectorEnv(Corridor, 5, autoreset_mode=mode, noisy=True) as envs:
            assert_same_trajectory(envs, make_local_corridors(5, mode), 0, 30)

    def test_invalid_action_steps_no_shard(self):
        with RemoteVectorEnv(Corridor, 5) as envs:
            envs.reset()
            with pytest.raises(ProtocolError, match="in lane 4"):
                envs.step([5, 5, 5, 5, 9])
            observations, *_ = envs.step([5] * 5)
        assert observations.tolist() == [[1]] * 5

    def test_num_envs_over_capacity_is_rejected(self):
        with pytest.raises(LimitError, match="is 7, but Corridor allows at most 6"):
            RemoteVectorEnv(Corridor, 7)


@pytest.mark.parametrize(
    ("make_env", "expected_limit"),
    [
        (lambda: RemoteEnv("mountain-car"), 5_000),
        (lambda: RemoteEnv("mountain-car", max_steps=7), 7),
        (lambda: gymnasium.make(MOUNTAIN_CAR_ID, max_episode_steps=5_001), 5_001),
        (lambda: gymnasium.make_vec(MOUNTAIN_CAR_ID, 2), 5_000),
        (lambda: gymnasium.make_vec(MOUNTAIN_CAR_ID, 2, max_episode_steps=9), 9),
    ],
)
def test_episode_is_truncated_at_step_limit(make_env, expected_limit):
    with make_env() as env:
        env.reset(seed=0)
        action = np.ones(env.action_space.shape, int)
        for step_count in range(1, expected_limit + 1):
            _, _, _, truncated, _ = env.step(action)
            assert np.all(truncated) == (step_count == expected_limit)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_builtin_vector_matches_single_envs(mode):
    reference = SyncVectorEnv([lambda: RemoteEnv("acrobot", max_steps=7)] * 3, autoreset_mode=mode)
    with RemoteVectorEnv("acrobot", 3, max_steps=7, autoreset_mode=mode) as envs:
        assert_same_trajectory(envs, reference, 1, 20)
    reference.close()


def test_step_before_reset_is_rejected(cart_pole_address):
    with RemoteEnv(cart_pole_address) as env, pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "message"),
    [
        (lambda env: env.step(2), ProtocolError, "action"),
        (lambda env: env.step(0.5), ProtocolError, "action"),
        (lambda env: env.step("left"), ProtocolError, "action"),
        (lambda env: env.step([0, 1]), ProtocolError, "action"),
        (lambda env: env.reset(options={"low": print}), OptionError, "must be numbers, text"),
        (lambda env: env.message("hello"), OptionError, "does not support messages"),
    ],
)
def test_session_stays_open_after_invalid_call(
    cart_pole_address, invalid_call, error_type, message
):
    with RemoteEnv(cart_pole_address) as env:
        env.reset(seed=0)
        with pytest.raises(error_type, match=message):
            invalid_call(env)
        env.reset()
        _, reward, *_ = env.step(0)
    assert reward == 1


def test_closed_client_rejects_reset(cart_pole_address):
    env = RemoteEnv(cart_pole_address)
    env.close()
    with pytest.raises(ProtocolError, match="closed"):
        env.reset()


def test_vector_session_stays_open_after_wrong_action_count(cart_pole_address):
    with RemoteVectorEnv(cart_pole_address, 2) as envs:
        envs.reset()
        with pytest.raises(ProtocolError, match="there are 3, expected 2"):
            envs.step([0, 0, 0])
        _, rewards, *_ = envs.step([0, 1])
    assert rewards.tolist() == [1, 1]


@pytest.mark.slow
def test_client_uses_one_session_and_releases_it_when_collected(serve):
    address = serve("env", "mountain-car", "--max-sessions=1").address
    env = RemoteEnv(address)
    start_positions = set()
    for seed in range(20):
        (position, _velocity), _ = env.reset(seed=seed % 10)
        start_positions.add(position)
    assert len(start_positions) == 10
    del env
    gc.collect()
    with RemoteEnv(address) as env:
        observation, _ = env.reset()
        assert observation in env.observation_space


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("is_vector", [False, True])
def test_info_options_keys_and_end_flags_match_gymnasium(rich_info_address, transport, is_vector):
    if is_vector:
        client = RemoteVectorEnv(rich_info_address, 3, transport=transport)
        reference = SyncVectorEnv([RichInfoEnv] * 3)
    else:
        client = RemoteEnv(rich_info_address, transport=transport)
        reference = RichInfoEnv()
    options = {"position": 1, "target": (0.5, [None])}
    with client:
        assert client.observation_space == reference.observation_space
        np.testing.assert_equal(
            client.reset(seed=0, options=options), reference.reset(seed=0, options=options)
        )
        action = np.ones(client.action_space.shape, int)
        for _ in range(2):
            *transition, info = client.step(action)
            *expected_transition, expected_info = reference.step(action)
            np.testing.assert_equal((transition, info), (expected_transition, expected_info))
            assert repr(info) == repr(expected_info)  # This compares the types too.
    _, _, terminated, truncated = transition
    assert np.all(terminated)
    assert np.all(truncated)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_vector_sessions_step_concurrently(rich_info_address, transport):
    with socket.create_server(("127.0.0.1", 0)) as barrier:
        barrier.settimeout(60)
        _, port = barrier.getsockname()
        keywords = {"num_sessions": 2, "transport": transport, "barrier_port": port}
        with (
            RemoteVectorEnv(rich_info_address, 2, **keywords) as envs,
            ThreadPoolExecutor() as pool,
        ):
            envs.reset()
            future = pool.submit(envs.step, [0, 0])
            # Neither step can return until both have started.
            for connection, _ in [barrier.accept() for _ in range(2)]:
                connection.close()
            *_, info = future.result()
    assert len(set(info["pid"])) == 2


@pytest.mark.parametrize("served", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_deep_copy_continues_independently_from_same_state(shared, served):
    keywords = {"env": shared("env", "mountain-car")} if served else {}
    with gymnasium.make(MOUNTAIN_CAR_ID, start="uniform", **keywords) as env:
        copy.deepcopy(env).close()
        env.reset(seed=3)
        env.step(0)
        with copy.deepcopy(env) as env_copy:
            expected = [env_copy.step(2) for _ in range(5)], env_copy.reset()
        np.testing.assert_equal(([env.step(2) for _ in range(5)], env.reset()), expected)


@pytest.mark.slow
def test_forked_client_raises_and_leaves_parent_connected(cart_pole_address):
    script = f"""
        import os
        from rlwire.gym import RemoteEnv
        env = RemoteEnv({cart_pole_address!r})
        env.reset(seed=0)
        if not os.fork():
            for call in (lambda: env.step(0), lambda: RemoteEnv({cart_pole_address!r})):
                try:
                    call()
                except Exception as error:
                    print(error, flush=True)
            env.close()
            os._exit(0)
        os.wait()
        print(env.step(0)[1])
    """
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=90
    )
    *errors, reward = result.stdout.splitlines()
    assert ['context="spawn"' in error for error in errors] == [True, True], result
    assert reward == "1.0"
