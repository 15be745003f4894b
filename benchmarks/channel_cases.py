"""Separate servers on one machine, over the local channel and over gRPC."""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import Any, override

import gymnasium
import numpy as np
from gym_client_cases import measure_step_rate
from gymnasium import spaces
from sarsa_cases import MOUNTAIN_CAR, measure_served_sarsa
from timing import RLWIRE, Case, start_server

from rlwire.gym import RemoteVectorEnv

TRANSPORTS = {"local channel": "auto", "gRPC": "grpc"}
IMAGE_SHAPE = 210, 160, 3


class ConstantImageEnv(gymnasium.Env[Any, Any]):
    """Returns one Atari-sized image at every step, so that only the transport costs time."""

    observation_space = spaces.Box(0, 255, IMAGE_SHAPE, np.uint8)
    action_space = spaces.Discrete(2)

    @override
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._image = np.ones(IMAGE_SHAPE, np.uint8)
        return self._image, {}

    @override
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._image, 0.0, False, False, {}


class ShareableImageEnv(ConstantImageEnv):
    """Runs in the server's own process, so a step over gRPC needs no second hop."""

    shareable = True


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases. Only those on the local channel have targets."""
    make_cart_pole = partial(gymnasium.make, "CartPole-v1")
    for name, transport in TRANSPORTS.items():
        has_targets = transport == "auto"
        for label, spec, make_env, env_count in [
            ("CartPole", "gym:CartPole-v1", make_cart_pole, 1),
            ("CartPole", "gym:CartPole-v1", make_cart_pole, 16),
            ("LunarLander", "gym:LunarLander-v3", partial(gymnasium.make, "LunarLander-v3"), 16),
            ("idle 210 × 160 × 3 images", f"{__file__}:ConstantImageEnv", ConstantImageEnv, 16),
            ("the same images, shareable", f"{__file__}:ShareableImageEnv", ConstantImageEnv, 16),
        ]:
            yield Case(
                f"{name}, `RemoteVectorEnv`, {label}, {env_count}",
                partial(_measure_remote_vector, spec, env_count, transport),
                {"`AsyncVectorEnv`": partial(_measure_async_vector_in_child, make_env, env_count)},
                2 if has_targets else None,
            )

    yield Case(
        "local channel, two servers, mountain-car 3, 1 run, four busy processes a core",
        partial(_measure_under_load, "auto"),
        {"gRPC": partial(_measure_under_load, "grpc")},
        target=1,
    )


def _measure_remote_vector(spec: str, env_count: int, transport: str) -> float:
    with (
        start_server(*RLWIRE, "env", spec, "--quiet") as address,
        RemoteVectorEnv(address, env_count, transport=transport) as envs,
    ):
        return _measure_vector_rate(envs)


@cache
def _measure_async_vector_in_child(make_env: Callable[[], Any], env_count: int) -> float:
    """Use a new process, since Gymnasium may fork its workers and gRPC forbids a fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_async_vector, make_env, env_count).result()


def _measure_async_vector(make_env: Callable[[], Any], env_count: int) -> float:
    multiprocessing.set_start_method(None, force=True)
    with closing(gymnasium.vector.AsyncVectorEnv([make_env] * env_count)) as envs:
        return _measure_vector_rate(envs)


def _measure_vector_rate(envs: Any) -> float:
    envs.action_space.seed(0)
    actions = [envs.action_space.sample() for _ in range(100)]
    return float(envs.num_envs * measure_step_rate(envs, actions))


def _measure_under_load(transport: str) -> float:
    with ExitStack() as stack:
        for _ in range(4 * len(os.sched_getaffinity(0))):
            process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.enter_context(process)
            stack.callback(process.kill)
        return measure_served_sarsa(MOUNTAIN_CAR, 3, 1, transport)
