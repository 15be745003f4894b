"""`--num-envs` against Stable-Baselines3's own parallel environments. It needs the sb3 extra."""

import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from timing import DURATION_SECONDS, PEERS_DIRECTORY, RLWIRE, Case, run_command

PEER = PEERS_DIRECTORY / "sb3_subproc.py"
COPY_COUNT = 8
ROLLOUT_STEPS = 2048 if DURATION_SECONDS >= 5 else 64  # PPO's default, or a quick trial.


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases."""
    yield Case(
        f"`sb3:PPO --num-envs {COPY_COUNT}` on a simulator that sleeps 5 ms a step",
        lambda: _measure_rate(_run_rlwire),
        {"Stable-Baselines3 with SubprocVecEnv": lambda: _measure_rate(_run_peer)},
        target=0.95,
    )


def _measure_rate(train: Callable[[str], object]) -> float:
    """Return the rate over one rollout and its update, as the simulators measure it."""
    with tempfile.TemporaryDirectory() as times_directory:
        train(times_directory)
        seconds = [float(path.read_text()) for path in Path(times_directory).iterdir()]
    return COPY_COUNT * ROLLOUT_STEPS / statistics.mean(seconds)


def _run_rlwire(times_directory: str) -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        agent = ["--agent", "sb3:PPO", f"-An_steps={ROLLOUT_STEPS}", "--num-envs", COPY_COUNT]
        env = ["--env", f"{PEER}:SleepingCartPole", f"-Erollout_steps={ROLLOUT_STEPS}"]
        env.append(f"-Etimes_directory={times_directory}")
        budget = ["--runs", 1, "--steps", 2 * ROLLOUT_STEPS * COPY_COUNT]
        run_command([*RLWIRE, "run", *agent, *env, *budget, "--out", output_directory])


def _run_peer(times_directory: str) -> None:
    run_command([sys.executable, PEER, COPY_COUNT, ROLLOUT_STEPS, times_directory])
