"""Experiments keep their finished rows and their users' files, and report losses accurately."""

import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import gymnasium
import pandas as pd
import pytest

from rlwire.experiment import IncompleteError, load, resume
from rlwire.experiment.storage.table_file import TableFile
from support import (
    ROOT,
    assert_same_rows,
    count_rows,
    get_error_line,
    get_fault_case_spec,
    start_cli,
    wait_for_exit,
    wait_until,
)
from support.storage import count_partial_episodes, edit_lines, read_files

SCRIPT = get_fault_case_spec("train_with_checkpoints")
ENDLESS_FLAGS = "--agent=random", "--env=acrobot", "--max-steps=500", f"--steps={10**10}"


def resave_run_as_float(directory):
    path = directory / "episodes.csv"
    pd.read_csv(path, dtype=str).astype({"run": float}).to_csv(path, index=False)


EDITS = {
    "states deleted": lambda directory: shutil.rmtree(directory / "states"),
    "metrics deleted": lambda directory: (directory / "metrics.csv").unlink(),
    "integers saved as floats": resave_run_as_float,
}


@pytest.fixture
def nondeterministic_spec():
    """An environment that declares that it is not repeatable, and is not."""
    from support.fault_cases.components import UnseededEnv

    gymnasium.register("Unseeded-v0", UnseededEnv, nondeterministic=True)
    yield "gym:Unseeded-v0"
    del gymnasium.registry["Unseeded-v0"]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_resume_keeps_unrepeatable_rows_after_edit(run, nondeterministic_spec, edit):
    settings = {"runs": 2, "episodes": 3, "save_agents": True, "in_process": True}
    results = run("sarsa", nondeterministic_spec, **settings)
    expected_rows = results.episodes.tolist()
    edit(results.folder)
    with suppress(IncompleteError):  # What was deleted cannot be restored.
        resume(results.folder, runs=3, in_process=True, picture=False)
    rows = load(results.folder).episodes
    assert rows[:6].tolist() == expected_rows
    assert len(rows) == 9


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_resume_restores_deleted_data_without_replacing_rows(run, edit):
    settings = {"episodes": 3, "max_steps": 50, "save_agents": True}
    directory = run("sarsa", "mountain-car", runs=2, **settings).folder
    edit(directory)
    contents = (directory / "episodes.csv").read_bytes()
    results = resume(directory, runs=3, picture=False, workers=1)
    expected = run("sarsa", "mountain-car", runs=3, **settings)
    assert_same_rows(results, expected)
    assert read_files(directory / "states") == read_files(expected.folder / "states")
    assert (directory / "episodes.csv").read_bytes().startswith(contents)


def test_added_column_survives_added_runs_and_extension(run):
    directory = run("sarsa", "mountain-car", runs=2, episodes=2, max_steps=50).folder
    path = directory / "episodes.csv"
    pd.read_csv(path).assign(note=list("abcd")).to_csv(path, index=False)
    expected_notes = pd.read_csv(path).set_index(["run", "episode"])["note"].to_dict()
    for change in ({"runs": 3}, {"episodes": 3}):
        resume(directory, picture=False, workers=1, **change)
        notes = pd.read_csv(path).set_index(["run", "episode"])["note"]
        assert notes.dropna().to_dict() == expected_notes
    assert len(load(directory).episodes) == 9


def test_failed_scripts_checkpoints_survive_resume(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FAIL", "1")
        with pytest.raises(IncompleteError):
            run(SCRIPT, "gym:CartPole-v1", runs=1, steps=400, out="out", in_process=True)
    for path in Path("out/files/config-0/run-0").iterdir():
        path.write_text("first attempt")
    resume("out", picture=False, in_process=True)
    assert read_files("out/files/config-0/run-0.attempt-1") == {
        "checkpoint-100.pt": b"first attempt",
        "checkpoint-200.pt": b"first attempt",
    }


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_extension_preserves_old_results(run, signal_number):
    directory = run(SCRIPT, "gym:CartPole-v1", runs=2, steps=400).folder
    expected = load(shutil.copytree(directory, "expected"))
    process = start_cli("resume", directory, "--steps", 30_000_000, "--no-picture")
    wait_until(lambda: list(directory.glob("files/*/*/checkpoint-1000.pt")))
    process.send_signal(signal_number)
    wait_for_exit(process)
    assert_same_rows(load(directory), expected)
    assert read_files(expected.folder, "files/**/*").items() <= read_files(directory).items()
    results = resume(directory, steps=400, picture=False)
    assert results.manifest.status == "finished"
    assert_same_rows(results, expected)


@pytest.fixture
def running_controller():
    """An experiment that is writing to `out`, and that never finishes."""
    process = start_cli("run", *ENDLESS_FLAGS, "--runs=1", "--out=out", "--no-picture")
    try:
        wait_until(lambda: count_partial_episodes("out"))
        yield process
    finally:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_old_controller_stops_when_directory_is_replaced(run, running_controller):
    running_controller.send_signal(signal.SIGSTOP)
    shutil.rmtree("out")
    run("sarsa", "mountain-car", runs=1, episodes=1, max_steps=5, out="out")
    expected_files = read_files("out")
    running_controller.send_signal(signal.SIGCONT)
    assert "deleted, moved or replaced" in get_error_line(wait_for_exit(running_controller))
    assert read_files("out") == expected_files


def test_deleted_directory_is_reported_as_lost(running_controller):
    running_controller.send_signal(signal.SIGSTOP)
    shutil.rmtree("out")
    running_controller.send_signal(signal.SIGCONT)
    error = get_error_line(wait_for_exit(running_controller))
    assert "its results are lost" in error
    assert "kept" not in error
    assert not Path("out").exists()


def test_retries_rewrite_no_table(run, monkeypatch, caplog):
    def reject_rewrite(file, *arguments):
        pytest.fail(f"{file.path.name} was rewritten")

    monkeypatch.setattr(TableFile, "generate_contents", reject_rewrite)
    settings = {"env_options": {"failure_episode": 9}, "runs": 40, "episodes": 10, "lanes": 10}
    with pytest.raises(IncompleteError) as failure:
        run("random", get_fault_case_spec("FlakyEnv"), in_process=True, **settings)
    assert "separately" in caplog.text
    results = load(failure.value.results.folder, partial=True)
    assert set(results.runs["outcome"]) == {"finished", "failed"}
    assert count_rows(results.folder / "episodes.csv") == results.runs["episodes"].sum()


def test_interrupted_format_2_directory_with_snapshots_resumes(run):
    """rlwire 0.2.0 wrote the directory, with rows after its snapshots. Never regenerate it."""
    directory = shutil.copytree(ROOT / "tests/experiment/format-2-interrupted", Path("interrupted"))
    assert load(directory, partial=True).runs["outcome"].tolist() == ["partial"] * 2
    expected = run("random", "mountain-car", runs=2, episodes=6, max_steps=5, record=True)
    results = resume(directory, picture=False, workers=1)
    assert_same_rows(results, expected)
    assert read_files(directory / "transitions") == read_files(expected.folder / "transitions")


def test_format_2_directory_with_incomplete_last_line_resumes(run):
    settings = {"runs": 3, "episodes": 4, "max_steps": 50}
    expected = run("sarsa", "mountain-car", **settings)
    directory = shutil.copytree(expected.folder, Path("interrupted"))
    manifest_path = directory / "experiment.json"
    manifest = json.loads(manifest_path.read_text()) | {"format": 2, "status": "interrupted"}
    manifest_path.write_text(json.dumps(manifest))
    edit_lines(directory / "runs.csv", lambda lines: lines[:2])
    episodes_path = directory / "episodes.csv"
    episodes_path.write_bytes(episodes_path.read_bytes()[:-5])
    assert load(directory, partial=True).runs["episodes"].sum() == 11
    assert_same_rows(resume(directory, picture=False, workers=1), expected)
    assert count_rows(episodes_path) == 12
