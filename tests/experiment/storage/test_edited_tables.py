"""A user's columns and a spreadsheet's layout survive appends and promotion."""

import csv
import io

import pandas as pd
import pytest

from rlwire.experiment import load
from rlwire.experiment.storage.successors import Successor
from support.storage import create_manifest, finish_run, open_writer, read_files

TABLE_NAMES = "episodes", "metrics", "runs"
LAYOUTS = {
    "commas": {},
    "semicolons": {"sep": ";"},
    "decimal commas": {"sep": ";", "decimal": ","},
    "tabs": {"sep": "\t"},
    "windows": {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
    "code page": {"encoding": "cp1252"},
    "quoted": {"quoting": csv.QUOTE_NONNUMERIC},
}


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS)
def layout(request, finished_directory, monkeypatch):
    """Save each table in this layout, with a note in every row and the columns reversed."""
    monkeypatch.setattr("rlwire.experiment.storage.tables.BLOCK_CHARACTERS", 128)
    for name in TABLE_NAMES:
        path = finished_directory / f"{name}.csv"
        frame = pd.read_csv(path)
        frame["note"] = [f'café {index}; "a, b"\nsecond line' for index in frame.index]
        frame["run"] = (
            frame["run"].astype(float) if "decimal" not in request.param else frame["run"]
        )
        frame[frame.columns[::-1]].to_csv(path, index=False, **request.param)
    return request.param


def read_frames(files, layout):
    options = {name: layout[name] for name in ("sep", "decimal", "encoding") if name in layout}
    return {name: pd.read_csv(io.BytesIO(files[f"{name}.csv"]), **options) for name in TABLE_NAMES}


def extend_first_config(directory):
    with open_writer(directory) as writer:
        keys = [(0, run) for run in range(3)]
        successors = {0: Successor("four episodes", resumes=True, verifies=True)}
        writer.begin(create_manifest(), keys, successors=successors)
        for key in keys:
            finish_run(writer, key, [2, 3])
        writer.promote_successors([0], create_manifest("finished"))


def test_appended_rows_follow_layout(finished_directory, layout):
    before = read_files(finished_directory, "*.csv")
    with open_writer(finished_directory) as writer:
        assert (len(writer.finished), len(writer.damaged)) == (6, 0)
        writer.begin(create_manifest(runs=4), [(0, 3)])
        finish_run(writer, (0, 3), range(3))
    after = read_files(finished_directory, "*.csv")
    assert all(after[name].startswith(contents) for name, contents in before.items())
    frames = read_frames(after, layout)
    assert frames["episodes"]["return"].tolist() == [0.5, 1.5, 2.5] * 7
    assert set(frames["metrics"]["name"]) == {"loss.mean"}
    assert load(finished_directory).episodes["return"].tolist() == [0.5, 1.5, 2.5] * 7


def test_promotion_keeps_layout_and_each_rows_note(finished_directory, layout):
    before = read_frames(read_files(finished_directory), layout)
    extend_first_config(finished_directory)
    after = read_frames(read_files(finished_directory), layout)
    for name, time_columns in {"episodes": ["episode"], "metrics": ["step"], "runs": []}.items():
        assert list(after[name].columns) == list(before[name].columns)
        key_columns = ["config", "run", *time_columns]
        old_notes, new_notes = (
            frames[name].set_index(key_columns)["note"].dropna().to_dict()
            for frames in (before, after)
        )
        assert new_notes == old_notes
    assert len(load(finished_directory).episodes) == 21


@pytest.mark.parametrize("layout", [{}], indirect=True)
def test_table_with_users_column_is_backed_up_before_promotion(finished_directory, layout):
    contents = (finished_directory / "episodes.csv").read_bytes()
    extend_first_config(finished_directory)
    assert (finished_directory / "backups/episodes-1.csv").read_bytes() == contents


def test_last_row_without_line_ending_is_kept(finished_directory):
    for name in TABLE_NAMES:
        path = finished_directory / f"{name}.csv"
        path.write_bytes(path.read_bytes().rstrip())
    with open_writer(finished_directory) as writer:
        assert not writer.damaged
        writer.begin(create_manifest(runs=4), [(0, 3)])
        finish_run(writer, (0, 3), range(3))
    results = load(finished_directory)
    assert (len(results.runs), len(results.episodes), len(results.metrics)) == (7, 21, 21)


def test_append_follows_layout_saved_during_experiment(writer, directory):
    finish_run(writer, (0, 0), range(2))
    path = directory / "episodes.csv"
    pd.read_csv(path).assign(note="x").to_csv(path, sep="\t")
    finish_run(writer, (0, 1), range(2))
    assert pd.read_csv(path, sep="\t")["return"].tolist() == [0.5, 1.5] * 2
