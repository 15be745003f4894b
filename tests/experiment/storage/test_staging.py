"""An attempt's rows are staged, and are committed with a snapshot or at the run's end."""

import logging
import os
import shutil
from pathlib import Path

import pytest

from rlwire.experiment import load
from rlwire.experiment.storage import journal
from rlwire.experiment.storage.directories import DirectoryLostError, lock_directory, replace_file
from rlwire.glue.errors import OptionError
from support import count_rows
from support.storage import (
    add_rows,
    create_manifest,
    edit_lines,
    finish_run,
    get_returns,
    open_writer,
    read_files,
)

KEY = 0, 0


def test_staged_rows_are_only_in_partial_results(writer, directory):
    add_rows(writer, KEY, range(2))
    assert count_rows(directory / "episodes.csv") == 0
    assert get_returns(directory, KEY) == []
    assert get_returns(directory, KEY, partial=True) == [0.5, 1.5]
    assert load(directory, partial=True).metrics["step"].tolist() == [10, 20]


def test_partial_results_join_committed_and_staged_rows(writer, directory):
    add_rows(writer, KEY, range(2))
    writer.add_snapshot(*KEY, b"data")
    add_rows(writer, KEY, [2])
    assert count_rows(directory / "episodes.csv") == 2
    assert get_returns(directory, KEY, partial=True) == [0.5, 1.5, 2.5]


def test_partial_results_tolerate_concurrent_commit(writer, directory):
    add_rows(writer, KEY, range(2))
    results = load(directory, partial=True)
    assert results.runs["episodes"].tolist() == [2]
    finish_run(writer, KEY, [2])
    assert results.episodes["return"].tolist() == [0.5, 1.5]


def test_truncated_journal_entry_is_ignored(writer, directory):
    add_rows(writer, KEY, range(2))
    add_rows(writer, KEY, [2])
    path = directory / "staging/rows.journal"
    data = path.read_bytes()
    path.write_bytes(data[: data.rindex(b"terminated")])
    assert get_returns(directory, KEY, partial=True) == [0.5, 1.5]


def test_discarded_attempt_rewrites_no_table(writer, directory):
    add_rows(writer, KEY, range(2))
    writer.add_snapshot(*KEY, b"data")
    add_rows(writer, KEY, [2, 3], offset=100)
    with (directory / "episodes.csv").open() as original_file:
        writer.discard_attempt(0, [0])
        assert get_returns(directory, KEY, partial=True) == [0.5, 1.5]
        finish_run(writer, KEY, [2])
        assert len(original_file.readlines()) == 4
    assert get_returns(directory, KEY) == [0.5, 1.5, 2.5]


def test_discarded_attempt_restarts_if_snapshot_was_deleted(writer, directory):
    add_rows(writer, KEY, range(2))
    writer.add_snapshot(*KEY, b"data")
    shutil.rmtree(directory / "snapshots")
    writer.discard_attempt(0, [0])
    finish_run(writer, KEY, range(3))
    assert get_returns(directory, KEY) == [0.5, 1.5, 2.5]


def test_journal_compaction_keeps_staged_rows(writer, directory, monkeypatch):
    monkeypatch.setattr(journal, "_MAX_BUFFERED_BYTES", 1_000)
    add_rows(writer, KEY, range(2))
    for _ in range(20):
        add_rows(writer, (0, 1), range(20))
        writer.discard_attempt(0, [1])
    assert (directory / "staging/rows.journal").stat().st_size < 6_000
    assert get_returns(directory, KEY, partial=True) == [0.5, 1.5]
    finish_run(writer, KEY, [2])
    assert get_returns(directory, KEY) == [0.5, 1.5, 2.5]


def test_finished_experiment_leaves_no_staging_directory(finished_directory):
    assert not (finished_directory / "staging").exists()


@pytest.mark.parametrize(("offset", "expected_configs"), [(0.5, set()), (0.75, {0})])
def test_restart_is_compared_with_committed_rows(writer, directory, offset, expected_configs):
    add_rows(writer, KEY, range(2))
    writer.add_snapshot(*KEY, b"data")
    writer.restart_runs(0, [0])
    assert writer.snapshots.read(KEY) is None
    finish_run(writer, KEY, range(2), offset)
    assert writer.unrepeatable_configs == expected_configs
    assert get_returns(directory, KEY) == [offset, 1 + offset]


@pytest.mark.parametrize(("can_resume", "expected_count"), [(True, 2), (False, 0)])
def test_failed_run_keeps_rows_until_it_is_retried(directory, can_resume, expected_count):
    with open_writer(directory) as writer:
        writer.begin(create_manifest())
        add_rows(writer, KEY, range(2))
        writer.add_snapshot(*KEY, b"data")
        add_rows(writer, KEY, [2])
        writer.fail_run(*KEY, {"cause": "an exception"})
    assert count_rows(directory / "episodes.csv") == 3
    with open_writer(directory) as writer:
        assert writer.failed == {KEY}
        writer.begin(create_manifest(), [KEY], lambda *_: can_resume)
        assert writer.get_episode_count(*KEY) == expected_count
        finish_run(writer, KEY, range(expected_count, 4))
    assert get_returns(directory, KEY) == [0.5, 1.5, 2.5, 3.5]
    assert load(directory).failures == []


@pytest.mark.parametrize("suffix", [b"0,0,3,10,3.", b"\0\0\0\0\n0,0,3,10,3.5,0.75,terminated\n"])
def test_incomplete_commit_is_rolled_back_to_snapshot(directory, suffix):
    with open_writer(directory) as writer:
        writer.begin(create_manifest())
        add_rows(writer, KEY, range(2))
        writer.add_snapshot(*KEY, b"data")
    with (directory / "episodes.csv").open("ab") as file:
        file.write(b"0,0,2,10,99.0,0.5,terminated\n" + suffix)
    with open_writer(directory) as writer:
        writer.begin(create_manifest(), [KEY])
        finish_run(writer, KEY, [2])
    assert get_returns(directory, KEY) == [0.5, 1.5, 2.5]


def test_normalization_is_stored_with_saved_agent(writer, directory):
    writer.add_state(0, 1, b"weights", b"statistics")
    writer.finish_runs(0, [0, 1], [False, False])
    results = load(directory)
    assert results.state(1) == b"weights"
    assert results.read_normalization(1) == b"statistics"
    assert results.read_normalization(0) == b""


def write_checkpoint(writer, text):
    path = Path(writer.get_agent_directory(*KEY), "checkpoint")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_restarted_run_gets_empty_directory_and_keeps_files(writer, directory, caplog):
    for text in ("first", "second"):
        write_checkpoint(writer, text)
        with caplog.at_level(logging.WARNING):
            writer.discard_attempt(0, [0])
    assert read_files(directory / "files/config-0") == {
        "run-0.attempt-1/checkpoint": b"first",
        "run-0.attempt-2/checkpoint": b"second",
    }
    assert caplog.text.count("run-0.attempt-") == 1


def test_resumed_run_keeps_agent_directory(writer, directory):
    write_checkpoint(writer, "first")
    writer.add_snapshot(*KEY, b"data")
    writer.discard_attempt(0, [0])
    assert read_files(directory / "files/config-0") == {"run-0/checkpoint": b"first"}


@pytest.mark.parametrize(
    "write",
    [
        lambda writer: writer.save_manifest(create_manifest()),
        lambda writer: finish_run(writer, KEY, [0]),
        lambda writer: writer.add_snapshot(*KEY, b"data"),
        lambda writer: writer.fail_run(*KEY, {}),
        lambda writer: writer.write_file("study.toml", b""),
    ],
    ids=["manifest", "rows", "snapshot", "failure", "file"],
)
def test_writer_rejects_replaced_directory(writer, directory, write):
    shutil.rmtree(directory)
    directory.mkdir()
    with lock_directory(directory), pytest.raises(DirectoryLostError, match="deleted, moved or"):
        write(writer)
    assert set(os.listdir(directory)) <= {".lock"}


def test_writer_does_not_recreate_deleted_directory(writer, directory):
    shutil.rmtree(directory)
    with pytest.raises(DirectoryLostError):
        writer.save_manifest(create_manifest())
    assert not directory.exists()


def test_rename_is_retried_after_permission_error(tmp_path, monkeypatch):
    errors = [PermissionError(13, "Access is denied")]
    original_replace = os.replace

    def fail_once(source, destination):
        if errors:
            raise errors.pop()
        original_replace(source, destination)

    monkeypatch.setattr(os, "replace", fail_once)
    replace_file(tmp_path / "file", [b"data"])
    assert not errors
    assert read_files(tmp_path) == {"file": b"data"}


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_append_does_not_change_linked_file(finished_directory, tmp_path, create_link):
    outside_path = (finished_directory / "episodes.csv").rename(tmp_path / "outside.csv")
    create_link(outside_path, finished_directory / "episodes.csv")
    with open_writer(finished_directory) as writer:
        writer.begin(create_manifest(runs=4), [(0, 3)])
        finish_run(writer, (0, 3), range(3))
    assert count_rows(outside_path) == 18
    assert count_rows(finished_directory / "episodes.csv") == 21


def test_invalid_row_is_reported_and_not_removed(finished_directory):
    path = finished_directory / "episodes.csv"
    edit_lines(path, lambda lines: [line.replace(",1.5,", ',"1,500",') for line in lines])
    contents = path.read_bytes()
    with pytest.raises(OptionError, match=f"{path} is damaged at line 3: return is"):
        open_writer(finished_directory).__enter__()
    assert path.read_bytes() == contents
