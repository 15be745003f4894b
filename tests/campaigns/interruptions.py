"""Kills long runs at random times. `resume` must give the files of an uninterrupted experiment.

The kills are divided between built-in components and a user's Python components. The latter log
each episode that they begin, which shows how many episodes were repeated.

usage: PYTHONPATH=tests python tests/campaigns/interruptions.py [KILLS [SEED [SNAPSHOT_SECONDS]]]
"""

import random
import signal
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from itertools import cycle, islice
from pathlib import Path

from rlwire.experiment import load, resume, run_study
from rlwire.experiment.storage.tables import get_state_path
from support import (
    USER_COMPONENTS,
    assert_same_rows,
    count_rows,
    start_cli,
    wait_for_exit,
    wait_until,
)
from support.storage import count_partial_episodes, read_files

SHARED_SETTINGS = "evaluate = 1\nsave_agents = true\nrecord = true\n"
STUDIES = {
    "built-in": """
        runs = 16
        steps = 150_000
        evaluate_steps = 40_000
        max_steps = 500
        [agents.sarsa]
        options = { basis = "fourier", order = 7 }
        [environments.mountain-car]
    """,
    "Python": f"""
        runs = 2
        episodes = 300
        evaluate_every = 100
        [agents.python]
        use = "{USER_COMPONENTS}:BanditAgent"
        [environments.python]
        use = "{USER_COMPONENTS}:EpisodeLoggingEnv"
        options = {{ file = "trace" }}
    """,
}


def read_run_files(directory):
    return read_files(directory, "states/*/*.state") | read_files(directory, "transitions/*/*.npy")


def take_episode_count():
    """Return the number of episodes that the Python environment has begun since the last call."""
    count = count_rows(Path("trace"))
    Path("trace").unlink(missing_ok=True)
    return count


def kill_and_resume(study_path, fraction, expected, snapshot_seconds):
    """Kill the study after `fraction` of its episodes. Return the number of snapshots it had."""
    directory = Path("out")
    flags = "--workers", 2, "--snapshot-seconds", snapshot_seconds, "--no-picture"
    controller = start_cli("run", study_path, "--out", directory, *flags)
    wait_until(lambda: count_partial_episodes(directory) > fraction * len(expected.episodes), 600)
    controller.kill()
    assert wait_for_exit(controller).returncode == -signal.SIGKILL, "it ended before the kill"
    finished_keys = load(directory).runs[["config", "run"]].tolist()
    state_paths = [get_state_path(directory, *key) for key in finished_keys]
    modification_times = [path.stat().st_mtime_ns for path in state_paths]
    snapshot_count = len(list(directory.glob("snapshots/*/*.snapshot")))

    assert_same_rows(resume(directory, picture=False), expected)
    new_times = [path.stat().st_mtime_ns for path in state_paths]
    assert new_times == modification_times, "a finished run was executed again"
    assert read_run_files(directory) == read_run_files(expected.folder)
    return snapshot_count


def main(kill_count=20, seed=0, snapshot_seconds=0.5):
    if kill_count < 1:
        raise SystemExit(f"KILLS is {kill_count:g}, expected at least 1.")
    rng = random.Random(seed)
    kill_counts = Counter(islice(cycle(STUDIES), int(kill_count)))
    for name, study_kill_count in kill_counts.items():
        with tempfile.TemporaryDirectory() as study_directory, chdir(study_directory):
            study_path = Path("study.toml").resolve()
            study_path.write_text(SHARED_SETTINGS + STUDIES[name])
            expected = run_study(study_path, out=Path("expected").resolve(), picture=False)
            expected_count = take_episode_count()
            for _ in range(study_kill_count):
                fraction = rng.uniform(0, 0.95)
                with tempfile.TemporaryDirectory(dir=study_directory) as trial, chdir(trial):
                    count = kill_and_resume(study_path, fraction, expected, snapshot_seconds)
                    report = f"{name}, killed at {fraction:.0%}: exact, {count} snapshots"
                    if expected_count:
                        report += f", {take_episode_count() - expected_count} episodes repeated"
                print(report)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
