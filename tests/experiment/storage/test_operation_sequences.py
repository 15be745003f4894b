"""Random sequences of operations, in real processes, lose no finished row and no user's file."""

import csv
import itertools
import random
import signal
from collections import defaultdict
from pathlib import Path

import pytest

from rlwire.experiment import load, run_study
from support import assert_same_rows, count_rows, start_cli, wait_for_exit, wait_until
from support.storage import read_files

CHANGES = "resume", "extend", "add runs", "rerun"
SIGNALS = None, signal.SIGINT, signal.SIGKILL
OUTPUT_DIRECTORY = Path("out")

# A return is 1000 * the agent's version + the episode's index + a fraction from the run's seed.
ENVIRONMENT_SOURCE = """
import time
import gymnasium

class Env(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(100)
    episode = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        return 0, {}

    def step(self, action):
        with open("steps.log", "a") as log:
            log.write("step\\n")
        time.sleep(0.04)
        return 0, 1000 * int(action) + self.episode + self.np_random.random(), True, False, {}
"""
AGENT_SOURCE = """
import uuid

class Agent:
    def __init__(self, folder, log, variant: int = 0):
        self.log = log
        self.episode_count = 0
        text = uuid.uuid4().hex
        if folder.absolute().parts[-3:-2] == ("files",):  # Not a check in a temporary directory.
            (folder / f"checkpoint-{text}").write_text(text)
            with open("checkpoints.log", "a") as file:
                file.write(text + "\\n")

    def start(self, observation):
        return VERSION

    def step(self, reward, observation):
        return VERSION

    def end(self, reward):
        self.episode_count += 1
        self.log("episodes", self.episode_count)

    def get_state(self):
        return b"%d %d" % (VERSION, self.episode_count)

    def set_state(self, state):
        pass
"""
STUDY = """
save_agents = true
record = true
[agents.agent]
use = "agent.py:Agent"
grid = { variant = [0, 1] }
[environments.env]
use = "environment.py:Env"
"""


class ExperimentModel:
    """Applies operations to the results directory, and checks what must survive them."""

    def __init__(self, rng):
        self.rng = rng
        self.version = 0
        self.run_count = 2
        self.episode_count = 4
        self.finished_returns = {}
        self.annotated_episodes = set()
        self.user_files = {}
        Path("environment.py").write_text(ENVIRONMENT_SOURCE)
        Path("study.toml").write_text(STUDY)
        Path("checkpoints.log").touch()
        self.edit_agent()

    def edit_agent(self):
        self.version += 1
        Path("agent.py").write_text(f"VERSION = {self.version}\n{AGENT_SOURCE}")

    def apply_change(self, change):
        if change == "extend":
            self.episode_count += self.rng.randint(1, 3)
        elif change == "add runs":
            self.run_count += 1
        elif change == "rerun":
            self.edit_agent()

    def get_flags(self):
        budget = "--runs", self.run_count, "--episodes", self.episode_count
        return *budget, "--workers", self.rng.choice([1, 2]), "--no-picture"

    def run_command(self, signal_number):
        """Start or resume the experiment, and send it `signal_number` at a random step."""
        command = "run", "study.toml", "--out", OUTPUT_DIRECTORY
        if OUTPUT_DIRECTORY.exists():
            command = "resume", OUTPUT_DIRECTORY, "--rerun-changed"
        snapshot_seconds = self.rng.choice([0, 0.01, 0.01])
        step_count = count_rows(Path("steps.log"))
        step_count += self.rng.randint(1, 2 * self.run_count * self.episode_count)
        process = start_cli(*command, *self.get_flags(), "--snapshot-seconds", snapshot_seconds)
        if signal_number:
            wait_until(
                lambda: process.poll() is not None or count_rows(Path("steps.log")) >= step_count
            )
            process.send_signal(signal_number)
        completed = wait_for_exit(process)
        assert "Traceback" not in completed.stderr, completed.stderr
        assert "error:" not in completed.stderr, completed.stderr
        assert signal_number or completed.returncode == 0, completed.stderr

    def add_user_data(self):
        """Add a file to one of rlwire's directories, and a note to each finished episode."""
        path = OUTPUT_DIRECTORY / self.rng.choice([".", "states/config-0", "files/config-1"])
        path.mkdir(parents=True, exist_ok=True)
        name = f"notes-{len(self.user_files)}.txt"
        (path / name).write_text(name)
        self.user_files[path / name] = name
        # The files of a replacement that a kill interrupted are not all moved yet.
        if not self.finished_returns or (OUTPUT_DIRECTORY / "staging/transaction.json").exists():
            return
        rows = read_episode_rows()
        for key, row in rows.items():
            if key[:2] in self.finished_returns:
                row["note"] = str(key)
                self.annotated_episodes.add(key)
        with (OUTPUT_DIRECTORY / "episodes.csv").open("w", newline="") as file:
            columns = dict.fromkeys([*next(iter(rows.values())), "note"])
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(rows.values())

    def check_finished_runs(self):
        """Each finished run is unchanged, or its whole configuration has complete successors."""
        results = load(OUTPUT_DIRECTORY)
        returns = defaultdict(list)
        for config, run, value in results.episodes[["config", "run", "return"]].tolist():
            returns[config, run].append(value)
        assert self.finished_returns.keys() <= returns.keys()
        assert len(results.metrics) == len(returns)
        versions = defaultdict(set)
        for (config, run), values in returns.items():
            version = int(values[0] // 1000)
            versions[config].add(version)
            episodes = range(results.configs[config].budget.episodes)
            assert list(map(int, values)) == [1000 * version + episode for episode in episodes]
            assert results.state(run, config) == b"%d %d" % (version, len(values))
            assert results.transitions(run, config)["reward"].tolist() == values
            old_values = self.finished_returns.get((config, run), [])
            assert len(values) >= len(old_values)
            if values[: len(old_values)] != old_values:
                assert old_values[0] // 1000 < version == self.version
        assert all(len(config_versions) == 1 for config_versions in versions.values())
        self.finished_returns = dict(returns)

    def check_user_data(self):
        assert {path: path.read_text() for path in self.user_files} == self.user_files
        checkpoints = read_files(OUTPUT_DIRECTORY, "files/**/checkpoint-*").values()
        assert set(Path("checkpoints.log").read_bytes().split()) <= set(checkpoints)
        rows = read_episode_rows() if self.annotated_episodes else {}
        assert all(rows[key]["note"] == str(key) for key in self.annotated_episodes)


def read_episode_rows():
    with (OUTPUT_DIRECTORY / "episodes.csv").open(newline="") as file:
        return {
            (int(row["config"]), int(row["run"]), int(row["episode"])): row
            for row in csv.DictReader(file)
        }


@pytest.mark.slow
def test_random_operations_lose_no_finished_row_or_user_file():
    """Each change meets each signal once, in a random order."""
    rng = random.Random(0)
    model = ExperimentModel(rng)
    operations = list(itertools.product(CHANGES, SIGNALS))
    rng.shuffle(operations)
    for change, signal_number in operations:
        print(change, repr(signal_number))  # pytest shows the sequence if the test fails.
        model.apply_change(change)
        model.run_command(signal_number)
        model.check_finished_runs()
        model.check_user_data()
        model.add_user_data()

    model.run_command(signal_number=None)
    model.check_finished_runs()
    model.check_user_data()
    assert model.finished_returns
    assert Path("checkpoints.log").read_text()
    budget = {"runs": model.run_count, "episodes": model.episode_count}
    assert_same_rows(load(OUTPUT_DIRECTORY), run_study("study.toml", picture=False, **budget))
