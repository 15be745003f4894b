"""Finished runs are replaced only by complete successors, and are repaired without replacement."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from rlwire.experiment import load
from rlwire.experiment.storage.comparison import RowMismatchError
from rlwire.experiment.storage.successors import Successor
from rlwire.glue.errors import OptionError
from support.storage import (
    add_rows,
    create_manifest,
    edit_lines,
    finish_run,
    get_returns,
    open_writer,
    read_files,
)

KEYS = [(0, 0), (0, 1), (0, 2)]
OLD_RETURNS = [0.5, 1.5, 2.5]
EXTENSION = {0: Successor("five episodes", resumes=True, verifies=True)}
RERUN = {0: Successor("new code", resumes=False, verifies=False)}


def begin_successors(writer, successors, pending=KEYS):
    writer.begin(create_manifest(), pending, successors=successors)


def write_successor_runs(writer):
    """Give each run of configuration 0 a successor with one episode, and a checkpoint."""
    begin_successors(writer, RERUN)
    for key in KEYS:
        agent_directory = Path(writer.get_agent_directory(*key))
        agent_directory.mkdir(parents=True)
        (agent_directory / "checkpoint").write_text("new")
        finish_run(writer, key, [0], offset=7, state=b"new")


def write_old_checkpoint(directory):
    path = directory / "files/config-0/run-0/checkpoint"
    path.parent.mkdir(parents=True)
    path.write_text("old")


def test_incomplete_successor_leaves_stored_results_unchanged(finished_directory):
    before = read_files(finished_directory)
    with open_writer(finished_directory) as writer:
        begin_successors(writer, EXTENSION)
        finish_run(writer, KEYS[0], [2, 3, 4], state=b"new")
        add_rows(writer, KEYS[1], [2, 3])
        assert writer.get_complete_successors() == set()
        with pytest.raises(ValueError, match="no complete successor"):
            writer.promote_successors([0], create_manifest())
    del before["experiment.json"]
    assert before.items() <= read_files(finished_directory).items()
    assert get_returns(finished_directory, KEYS[1], partial=True) == OLD_RETURNS


def test_successor_resumes_from_stored_snapshots(finished_directory):
    with open_writer(finished_directory) as writer:
        begin_successors(writer, EXTENSION)
        for key in KEYS:
            assert writer.snapshots.read(key).data == b"after two episodes"
            add_rows(writer, key, [2])
            writer.discard_attempt(0, [key[1]])
            finish_run(writer, key, [2, 3], state=b"new")
        writer.promote_successors(writer.get_complete_successors(), create_manifest("finished"))
    results = load(finished_directory)
    assert results.episodes["return"].tolist() == [*OLD_RETURNS, 3.5] * 3 + OLD_RETURNS * 3
    assert results.metrics["value"].tolist() == results.episodes["return"].tolist()
    assert [results.state(0, config) for config in range(2)] == [b"new", b"old"]
    assert not (finished_directory / "staging").exists()


@pytest.mark.parametrize(("successors", "expected_runs"), [(EXTENSION, {0}), (RERUN, set())])
def test_successor_is_continued_only_with_same_token(finished_directory, successors, expected_runs):
    with open_writer(finished_directory) as writer:
        begin_successors(writer, EXTENSION)
        finish_run(writer, KEYS[0], [2, 3])
    with open_writer(finished_directory) as writer:
        assert writer.get_successor_finished(0, successors[0].token) == expected_runs
        begin_successors(writer, successors, KEYS[1:])
        assert {run for config, run in writer.finished if config == 0} == expected_runs


def test_successor_with_different_episode_is_rejected(finished_directory):
    with open_writer(finished_directory) as writer:
        begin_successors(writer, EXTENSION)
        with pytest.raises(RowMismatchError, match=r"episode 2 .* return 2\.75 .* return 2\.5"):
            add_rows(writer, KEYS[0], [2], offset=0.75)


def test_successor_with_fewer_episodes_is_rejected(finished_directory):
    with open_writer(finished_directory) as writer:
        begin_successors(writer, EXTENSION)
        with pytest.raises(RowMismatchError, match="it has 2 episodes, but 3 were stored"):
            finish_run(writer, KEYS[0])


def test_promotion_deletes_stale_snapshots_and_keeps_users_files(finished_directory):
    write_old_checkpoint(finished_directory)
    (finished_directory / "states/config-0/run-notes.state").write_text("notes")
    with open_writer(finished_directory) as writer:
        write_successor_runs(writer)
        writer.promote_successors([0], create_manifest("finished"))
        assert {config for config, _ in writer.snapshots.list_runs()} == {1}
    assert read_files(finished_directory / "files/config-0", "run-0*/*") == {
        "run-0/checkpoint": b"new",
        "run-0.attempt-1/checkpoint": b"old",
    }
    assert (finished_directory / "states/config-0/run-notes.state").exists()


def test_discarded_successor_keeps_users_files(finished_directory):
    write_old_checkpoint(finished_directory)
    with open_writer(finished_directory) as writer:
        write_successor_runs(writer)
    with open_writer(finished_directory) as writer:
        writer.begin(create_manifest())
    assert read_files(finished_directory / "files/config-0", "run-0*/*") == {
        "run-0/checkpoint": b"old",
        "run-0.attempt-1/checkpoint": b"new",
    }


def test_unfinished_run_continues_after_successor_is_promoted(directory):
    with open_writer(directory) as writer:
        writer.begin(create_manifest())
        add_rows(writer, KEYS[0], range(2))
        writer.add_snapshot(*KEYS[0], b"data")
    with open_writer(directory) as writer:
        begin_successors(writer, EXTENSION)
        writer.promote_successors(writer.get_complete_successors(), create_manifest())
        assert writer.snapshots.read(KEYS[0]).data == b"data"
        add_rows(writer, KEYS[0], [2])
        assert get_returns(directory, KEYS[0], partial=True) == OLD_RETURNS
        finish_run(writer, KEYS[0])
    assert get_returns(directory, KEYS[0]) == OLD_RETURNS


def intercept_file_operations(patch, callback):
    """Call `callback` before each rename, link or deletion."""

    def wrap_operation(operation):
        def call_operation(*args, **kwargs):
            callback()
            return operation(*args, **kwargs)

        return call_operation

    for name in ("replace", "link", "unlink"):
        patch.setattr(os, name, wrap_operation(getattr(os, name)))


def read_version(directory):
    """Return "old" or "new", and assert that all of the results are of that version."""
    results = load(directory)
    is_new = results.manifest.status == "finished"
    assert results.episodes["return"].tolist() == ([7] if is_new else OLD_RETURNS) * 3 + (
        OLD_RETURNS * 3
    )
    assert results.metrics["value"].tolist() == results.episodes["return"].tolist()
    version = "new" if is_new else "old"
    assert {results.state(run).decode() for run in range(3)} == {version}
    return version


def test_promotion_is_atomic_under_kill_at_any_point(finished_directory, tmp_path):
    write_old_checkpoint(finished_directory)
    copies = []

    def copy_directory():  # A kill leaves the directory as it is at this point.
        copies.append(shutil.copytree(finished_directory, tmp_path / f"copy-{len(copies)}"))

    with open_writer(finished_directory) as writer, pytest.MonkeyPatch.context() as patch:
        write_successor_runs(writer)
        intercept_file_operations(patch, copy_directory)
        writer.promote_successors([0], create_manifest("finished"))
    versions = []
    for copy in copies:
        versions.append(read_version(copy))
        with open_writer(copy) as writer:
            assert not writer.damaged
            expected_runs = {0, 1, 2} if versions[-1] == "old" else set()
            assert writer.get_successor_finished(0, "new code") == expected_runs
        assert read_version(copy) == versions[-1]
        checkpoints = read_files(copy / "files/config-0", "run-0*/*")
        assert checkpoints["run-0/checkpoint"].decode() == versions[-1]
        assert sorted(checkpoints.values()) == [b"new", b"old"]
    assert [version for version, _ in itertools.groupby(versions)] == ["old", "new"]


def test_interrupted_promotion_is_not_overwritten_by_old_manifest(finished_directory):
    def interrupt_after_commit():
        if (finished_directory / "staging/transaction.json").exists():
            raise KeyboardInterrupt

    with open_writer(finished_directory) as writer:
        write_successor_runs(writer)
        with pytest.MonkeyPatch.context() as patch:
            intercept_file_operations(patch, interrupt_after_commit)
            with pytest.raises(KeyboardInterrupt):
                writer.promote_successors([0], create_manifest(seed=99))
        writer.save_manifest(create_manifest("interrupted"))
    results = load(finished_directory)
    assert (results.manifest.status, results.manifest.settings.seed) == ("interrupted", 99)
    assert get_returns(finished_directory, KEYS[0]) == [7]


def test_transaction_cannot_name_path_outside_directory(finished_directory, tmp_path):
    (tmp_path / "outside.csv").touch()
    (finished_directory / "staging").mkdir()
    record = json.dumps({"removed": ["../outside.csv"]})
    (finished_directory / "staging/transaction.json").write_text(record)
    with pytest.raises(OptionError, match=r"transaction\.json is damaged"):
        open_writer(finished_directory).__enter__()
    assert (tmp_path / "outside.csv").exists()


def remove_second_row(path):
    edit_lines(path, lambda lines: [*lines[:2], *lines[3:]])


DAMAGES = {
    "states": lambda directory: shutil.rmtree(directory / "states"),
    "metrics": lambda directory: (directory / "metrics.csv").unlink(),
    "episodes": lambda directory: (directory / "episodes.csv").unlink(),
    "runs": lambda directory: (directory / "runs.csv").unlink(),
    "one episode": lambda directory: remove_second_row(directory / "episodes.csv"),
    "one metric": lambda directory: remove_second_row(directory / "metrics.csv"),
    "one run": lambda directory: remove_second_row(directory / "runs.csv"),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_repair_adds_only_what_is_missing(finished_directory, damage):
    original = read_files(finished_directory)
    damage(finished_directory)
    surviving = read_files(finished_directory, "*.csv")
    with open_writer(finished_directory) as writer:
        damaged = sorted(writer.damaged)
        assert damaged
        writer.begin(create_manifest(), damaged)
        for key in damaged:
            assert writer.snapshots.read(key) is None
            finish_run(writer, key, range(3))
        assert (len(writer.finished), len(writer.damaged)) == (6, 0)
        writer.save_manifest(create_manifest("finished"))
    repaired = read_files(finished_directory)
    for name, contents in original.items():
        assert sorted(repaired[name].splitlines()) == sorted(contents.splitlines())
        assert repaired[name].startswith(surviving.get(name, b""))


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_repair_with_different_rows_changes_nothing(finished_directory, damage):
    damage(finished_directory)
    surviving = read_files(finished_directory)
    del surviving["experiment.json"]
    for _ in range(2):  # The first attempt must not make the run look unfinished.
        with open_writer(finished_directory) as writer:
            key = min(writer.damaged)
            writer.begin(create_manifest(), [key])
            with pytest.raises(RowMismatchError, match="stored rows are kept"):
                finish_run(writer, key, range(3), offset=0.75, state=b"new")
            writer.fail_run(*key, {"cause": "a mismatch"})
    assert surviving.items() <= read_files(finished_directory).items()
    assert b"new" not in read_files(finished_directory).values()


def test_repeated_row_is_reported_and_not_removed(finished_directory):
    edit_lines(finished_directory / "metrics.csv", lambda lines: [*lines, lines[-1]])
    with open_writer(finished_directory) as writer, pytest.raises(OptionError, match="extra rows"):
        writer.begin(create_manifest(), writer.damaged)
