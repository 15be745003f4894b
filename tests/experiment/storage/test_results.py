"""`load` reads tables in any layout, and names the cause if one is invalid."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from gymnasium import Env, spaces

import rlwire.experiment
from rlwire.experiment import load
from rlwire.experiment.storage import tables
from rlwire.glue.errors import OptionError
from support.storage import FORMAT_1_DIRECTORY, FORMAT_2_DIRECTORY, edit_lines

TABLE_NAMES = "episodes", "evaluation", "runs"
FAILURE = {"config": 0, "run": 1, "seed": 0, "episode": 4, "cause": "lost", "traceback": "..."}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    settings = {"runs": 3, "episodes": 4, "evaluate_every": 2, "evaluate": 1, "max_steps": 300}
    out = tmp_path_factory.mktemp("results") / "original"
    return rlwire.experiment.run(
        "sarsa", "mountain-car", out=out, picture=False, workers=1, **settings
    )


@pytest.fixture
def results_directory(original, tmp_path, monkeypatch):
    """A copy of `original`."""
    monkeypatch.setattr(
        "rlwire.experiment.storage.tables.BLOCK_CHARACTERS", 128
    )  # Many blocks, from small tables.
    return shutil.copytree(original.folder, tmp_path / "copy")


def update_manifest(results_directory, **changes):
    path = results_directory / "experiment.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


SPREADSHEET_FORMATS = {
    "shuffled": lambda frame: frame.sample(frac=1, random_state=0).to_csv(index=False),
    "reversed": lambda frame: frame[::-1].to_csv(index=False),
    "quoted": lambda frame: frame.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "windows": lambda frame: "\ufeff" + frame.to_csv(index=False, lineterminator="\r\n"),
    "no last newline": lambda frame: frame.to_csv(index=False).rstrip(),
    "an index and a note": lambda frame: frame.assign(note="a, b").to_csv(),
    "columns reordered": lambda frame: frame[frame.columns[::-1]].to_csv(index=False),
    "semicolons": lambda frame: frame.to_csv(index=False, sep=";").replace(".", ","),
    "tabs": lambda frame: frame.rename(columns=str.title).to_csv(index=False, sep="\t"),
    "counts as floats": lambda frame: frame.assign(run=frame["run"] + ".0").to_csv(),
    "exponents": lambda frame: frame.assign(run=frame["run"] + "e+00").to_csv(),
    "empty rows": lambda frame: frame.to_csv(index=False).replace("\n", "\n,,,,,,\n\n"),
}


@pytest.mark.parametrize("convert_to_text", SPREADSHEET_FORMATS.values(), ids=SPREADSHEET_FORMATS)
def test_resaved_tables_load_unchanged(original, results_directory, convert_to_text):
    for name in TABLE_NAMES:
        path = results_directory / f"{name}.csv"
        path.write_bytes(convert_to_text(pd.read_csv(path, dtype=str)).encode())
    results = load(results_directory)
    for name in TABLE_NAMES:
        np.testing.assert_array_equal(getattr(results, name), getattr(original, name))
    streamed = np.concatenate(list(results.read_chunks(tables.EPISODES)))
    assert all(streamed["episode"][streamed["run"] == r].tolist() == [0, 1, 2, 3] for r in range(3))


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        (4, "nan", "line 10: return is 'nan'"),
        (4, "", "line 10: return is ''"),
        (4, '"-1,000"', "line 10: return is '-1.000'"),
        (3, "-5", "line 10: steps is '-5'"),
        (3, "1.000", "line 10: steps is '1.000'"),
        (3, "2.5e0", "line 10: steps is '2.5e0'"),
        (3, "9e19", "line 10: steps is '9e19'"),
        (6, "won", "line 10: outcome is 'won', expected terminated or"),
        (6, "truncated,1", "line 10: it has 8 values for 7 columns"),
        (2, "9", "episode . is repeated, or the one before it is missing"),
        (1, "7", "has 3 rows for run . of configuration 0, but 4 were written"),
    ],
)
def test_invalid_episode_error_names_line_or_run(results_directory, column, value, cause):
    def replace_value(lines):
        values = lines[9].split(",")
        values[column] = value
        return [*lines[:9], ",".join(values), *lines[10:]]

    edit_lines(results_directory / "episodes.csv", replace_value)
    with pytest.raises(OptionError, match=cause):
        _ = load(results_directory).episodes


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda lines: ["My runs", *lines], "first line needs one column named config"),
        (lambda lines: [*lines, lines[-1]], "listed twice"),
        (lambda lines: lines[:-1], "lists 2 runs, but 3 ended"),
    ],
)
def test_invalid_runs_table_is_rejected(results_directory, change, cause):
    edit_lines(results_directory / "runs.csv", change)
    with pytest.raises(OptionError, match=cause):
        _ = load(results_directory).runs


def test_manifest_with_reordered_configs_is_rejected(finished_directory):
    configs = json.loads((finished_directory / "experiment.json").read_text())["configs"]
    update_manifest(finished_directory, configs=configs[::-1])
    with pytest.raises(OptionError, match="in the order of their numbers"):
        _ = load(finished_directory).episodes


@pytest.mark.parametrize(
    ("row", "cause"),
    [("0,0,1,,0.5", "name is '', expected text"), ("0,0,1,loss,NaN", "value is 'NaN'")],
)
def test_metric_without_name_or_value_is_rejected(results_directory, row, cause):
    edit_lines(results_directory / "metrics.csv", lambda lines: [lines[0], row, *lines[2:]])
    with pytest.raises(OptionError, match=f"line 2: {cause}"):
        _ = load(results_directory).metrics


def test_missing_seeds_are_regenerated(original, results_directory):
    update_manifest(results_directory, seeds={})
    assert load(results_directory).manifest.seeds == original.manifest.seeds


def test_seed_lists_of_unequal_length_are_rejected(original, results_directory):
    update_manifest(
        results_directory, seeds=original.manifest.seeds.model_dump() | {"dynamics": []}
    )
    with pytest.raises(OptionError, match="damaged at seeds: each list needs one seed for each"):
        load(results_directory)


def test_evaluations_within_one_episode_are_sorted_by_step(run):
    settings = {"runs": 1, "steps": 30, "evaluate_steps": 10, "evaluate": 1, "max_steps": 50}
    results_directory = run("sarsa", "mountain-car", **settings).folder
    edit_lines(results_directory / "evaluation.csv", lambda lines: [lines[0], *lines[:0:-1]])
    assert load(results_directory).evaluation["trained_steps"].tolist() == [10, 20, 30]


@pytest.fixture
def running_directory(results_directory):
    """Results in which run 0 has finished, run 1 has failed and run 2 is in progress."""
    update_manifest(results_directory, status="running")
    edit_lines(
        results_directory / "runs.csv",
        lambda lines: [*lines[:2], lines[2].replace("finished", "failed")],
    )
    failure_path = tables.get_failure_path(results_directory, 0, 1)
    failure_path.parent.mkdir(parents=True)
    failure_path.write_text(json.dumps(FAILURE))
    return results_directory


def test_load_omits_rows_of_unfinished_and_failed_runs(running_directory):
    results = load(running_directory)
    assert results.runs[["outcome", "episodes"]].tolist() == [("finished", 4), ("failed", 0)]
    assert set(results.episodes["run"]) == {0}
    assert [failure.model_dump() for failure in results.failures] == [FAILURE]


def test_partial_load_omits_rows_appended_after_it_counted_them(original, running_directory):
    results = load(running_directory, partial=True)
    assert results.runs["outcome"].tolist() == ["finished", "failed", "partial"]
    with (running_directory / "episodes.csv").open("a") as file:
        file.write("0,2,4,9,-9.0,-9.0,terminated\n0,2,5,9,-")
    np.testing.assert_array_equal(results.episodes, original.episodes)
    assert load(running_directory, partial=True).runs["episodes"].tolist() == [4, 4, 5]


def test_format_1_loads_with_computed_trained_steps():
    results = load(FORMAT_1_DIRECTORY)
    steps = pd.read_csv(FORMAT_1_DIRECTORY / "episodes.csv").groupby("run")["steps"].sum()
    assert results.evaluation["trained_steps"].tolist() == steps.repeat(2).tolist()
    for name in TABLE_NAMES:
        stored = pd.read_csv(FORMAT_1_DIRECTORY / f"{name}.csv").sort_values("run", kind="stable")
        loaded = pd.DataFrame(getattr(results, name))[stored.columns]
        pd.testing.assert_frame_equal(loaded, stored.reset_index(drop=True))


def test_format_2_loads_completely():
    """The directory was written when the format was released. Never regenerate it."""
    results_directory = FORMAT_2_DIRECTORY
    results = load(results_directory, partial=True)
    for name in (*TABLE_NAMES, "metrics"):
        stored = pd.read_csv(results_directory / f"{name}.csv").sort_values(
            ["config", "run"], kind="stable"
        )
        loaded = pd.DataFrame(getattr(results, name))
        pd.testing.assert_frame_equal(loaded[stored.columns], stored.reset_index(drop=True))
    (failure,) = results.failures
    assert (failure.config, failure.run, failure.episode) == (1, 0, 2)
    assert "the cable came loose" in failure.traceback


def test_format_2_saved_agents_can_be_loaded(run):
    settings = {"runs": 3, "evaluate": 1, "max_steps": 150, "evaluate_only": True}
    options = {"basis": "fourier", "order": 2}
    results = run(
        "sarsa", "mountain-car", agent_options=options, load=FORMAT_2_DIRECTORY, **settings
    )
    assert results.configs[0].loaded.config == 0
    assert results.runs["outcome"].tolist() == ["finished"] * 3


def test_computed_trained_steps_match_recorded_steps(original, results_directory):
    path = results_directory / "evaluation.csv"
    pd.read_csv(path).iloc[:, :7].to_csv(path, index=False)
    steps = original.episodes["steps"].reshape(3, 4).cumsum(axis=1)[:, 1::2].ravel().tolist()
    assert load(results_directory).evaluation["trained_steps"].tolist() == steps
    assert original.evaluation["trained_steps"].tolist() == steps


def test_transitions_with_many_fields_are_loaded(run):
    class ManySensorsEnv(Env):
        observation_space = spaces.Dict({f"sensor_{i}": spaces.Discrete(2) for i in range(400)})
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return dict.fromkeys(self.observation_space, 0), {}

        def step(self, action):
            return dict.fromkeys(self.observation_space, 1), 0.0, True, False, {}

    results = run("random", ManySensorsEnv, runs=1, episodes=2, record=True, in_process=True)
    assert results.transitions(0)["next_observation.sensor_399"].tolist() == [1, 1]


def test_truncated_transitions_are_rejected(run):
    results = run("random", "mountain-car", runs=1, steps=10, record=True)
    path = tables.get_transitions_path(results.folder, 0, 0)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(OptionError, match="was not copied whole"):
        results.transitions(0)


def test_html_representation_escapes_labels(results_directory):
    (config,) = json.loads((results_directory / "experiment.json").read_text())["configs"]
    update_manifest(results_directory, configs=[config | {"label": "<b>mine</b>"}])
    results = load(results_directory)
    assert "<td>0</td><td>&lt;b&gt;mine&lt;/b&gt;</td><td>3</td>" in results._repr_html_()
