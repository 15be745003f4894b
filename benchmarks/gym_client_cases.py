"""A served Gymnasium environment, stepped through the Gymnasium clients and by the controller."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from timing import (
    RLWIRE,
    Case,
    measure_call_rate,
    measure_dm_env_rpc,
    measure_rlwire_rate,
    start_server,
)

from rlwire.gym import RemoteEnv, RemoteVectorEnv

ENV_ID = "CartPole-v1"
LANE_COUNT = 64
SERVER_COMMAND = (*RLWIRE, "env", f"gym:{ENV_ID}", "--quiet")


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases."""
    peers = {"dm_env_rpc, an empty task": measure_dm_env_rpc}
    yield Case("one served CartPole, as a gymnasium.Env", _measure_remote_env, peers, target=1)
    yield Case("one served CartPole, under rlwire run", _measure_controller, peers, target=1)
    yield Case(
        f"{LANE_COUNT} served CartPoles, as a VectorEnv",
        _measure_remote_vector,
        {"a local SyncVectorEnv": _measure_local_vector},
        target=0.5,
    )


def measure_step_rate(env: Any, actions: list[Any]) -> float:
    """Return the calls of `env.step` per second. Resets take time, but are not counted."""
    needs_reset = isinstance(env, gymnasium.Env)

    def apply_actions() -> None:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if needs_reset and (terminated or truncated):
                env.reset()

    env.reset(seed=0)
    apply_actions()  # Loads the kernels.
    return measure_call_rate(apply_actions, len(actions))


def _measure_remote_env() -> float:
    with start_server(*SERVER_COMMAND) as address, RemoteEnv(address) as env:
        return measure_step_rate(env, np.random.default_rng(0).integers(2, size=100).tolist())


def _measure_controller() -> float:
    with start_server(*SERVER_COMMAND) as address:
        return measure_rlwire_rate("--agent", "random", "--env", address, "--runs", 1)


def _measure_remote_vector() -> float:
    with start_server(*SERVER_COMMAND) as address:
        return _measure_vector_rate(RemoteVectorEnv(address, LANE_COUNT))


def _measure_local_vector() -> float:
    return _measure_vector_rate(gymnasium.make_vec(ENV_ID, LANE_COUNT, vectorization_mode="sync"))


def _measure_vector_rate(envs: gymnasium.vector.VectorEnv[Any, Any, Any]) -> float:
    actions = np.random.default_rng(0).integers(2, size=(100, LANE_COUNT))
    with closing(envs):
        return LANE_COUNT * measure_step_rate(envs, list(actions))
