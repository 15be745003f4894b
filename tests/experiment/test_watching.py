"""The progress bar, TensorBoard's event files and the recorded provenance."""

import os
import pty
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from rlwire.experiment import resume
from support import RLWIRE, get_case_spec


def read_scalars(directory, run_index):
    """Return the (step, value) points that TensorBoard reads for a run, by tag."""
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (run_directory,) = Path(directory).glob(f"tensorboard/*/run-{run_index}")
    events = reader.EventAccumulator(str(run_directory)).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def test_progress_bar_shows_recent_return():
    components = "--agent", get_case_spec("Agent"), "--env", get_case_spec("Walk")
    command = [*RLWIRE, "run", *components, "--runs=1", "--episodes=3", "--no-picture"]
    controller_end, terminal_end = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    output = b""
    with subprocess.Popen(command, stderr=terminal_end, stdout=terminal_end, env=variables):
        os.close(terminal_end)
        with suppress(OSError):
            while data := os.read(controller_end, 4096):
                output += data
    os.close(controller_end)
    assert b"recent return -10" in output


def test_tensorboard_has_returns_and_metrics_of_extended_experiment(run):
    pytest.importorskip("tensorboard")
    run("sarsa", "mountain-car", runs=2, episodes=2, evaluate=1, out="out", snapshot_seconds=1e-9)
    results = resume("out", episodes=5, tensorboard=True, picture=False)
    scalars = read_scalars("out", 1)

    rows = results.episodes[results.episodes["run"] == 1]
    expected_points = list(zip(rows["steps"].cumsum(), rows["return"], strict=True))
    assert scalars["episode/return"] == expected_points
    assert scalars["evaluation/return"] == [(rows["steps"].sum(), results.evaluation["return"][1])]
    for name in set(results.metrics["name"]):
        logged = results.metrics[(results.metrics["run"] == 1) & (results.metrics["name"] == name)]
        np.testing.assert_allclose(scalars[name], logged[["step", "value"]].tolist(), rtol=1e-6)


def test_manifest_records_library_versions_and_git_commit(run, tmp_path):
    Path("task.py").write_text(
        "import pandas, gymnasium\ndef make():\n    return gymnasium.make('CartPole-v1')\n"
    )
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "task.py"], ["commit", "-m", "Add a task"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    manifest = run("random", "task.py:make", runs=1, episodes=1, in_process=True).manifest
    assert manifest.versions["pandas"] == pd.__version__
    assert manifest.commits == {str(tmp_path): commit}
