"""Random play in PettingZoo's games under rlwire, against PettingZoo's documented loop."""

import time
from collections.abc import Iterator
from functools import partial

import mpe2  # noqa: F401  Importing it registers its games.
import pettingzoo
from timing import DURATION_SECONDS, Case, measure_rlwire_rate


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases. A step is one move, or one joint action of a parallel game."""
    for title, name, measure_plain_loop in (
        ("tic-tac-toe", "classic.tictactoe_v3", _measure_turn_based_loop),
        ("rock-paper-scissors", "classic.rps_v2", _measure_parallel_loop),
        ("MPE simple_spread", "mpe2.simple_spread_v4", _measure_parallel_loop),
    ):
        arguments = "--agent", "random", "--env", f"pettingzoo:{name}", "--runs", 1, "--no-picture"
        game_id = name.replace("mpe2.", "mpe.").replace(".", "/")
        yield Case(
            f"random players in {title}, one run",
            partial(measure_rlwire_rate, *arguments, steps=2_000),
            {"a plain PettingZoo loop": partial(measure_plain_loop, game_id)},
            target=0.6,
        )


def _measure_turn_based_loop(game_id: str) -> float:
    env = pettingzoo.make("aec", game_id)
    step_count = 0
    start_time = time.perf_counter()
    while (elapsed_seconds := time.perf_counter() - start_time) < DURATION_SECONDS:
        env.reset()
        for agent in env.agent_iter():
            observation, _, terminated, truncated, _ = env.last()
            action = None
            if not (terminated or truncated):
                action = env.action_space(agent).sample(observation["action_mask"])
                step_count += 1
            env.step(action)
    return step_count / elapsed_seconds


def _measure_parallel_loop(game_id: str) -> float:
    env = pettingzoo.make("parallel", game_id)
    step_count = 0
    start_time = time.perf_counter()
    while (elapsed_seconds := time.perf_counter() - start_time) < DURATION_SECONDS:
        env.reset()
        while env.agents:
            env.step({agent: env.action_space(agent).sample() for agent in env.agents})
            step_count += 1
    return step_count / elapsed_seconds
