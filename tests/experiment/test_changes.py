"""`resume` detects changed code and data, and never loses or pools runs because of them."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from rlwire.experiment import IncompleteError, load, resume, run_study
from rlwire.glue.errors import OptionError
from support import (
    assert_same_rows,
    get_fault_case_spec,
    list_returns,
    start_cli,
    wait_for_exit,
    wait_until,
)

INLINE = {"picture": False, "in_process": True}
ENV_SOURCE = """
import pathlib, time
import gymnasium

class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return 0, {{}}

    def step(self, action):
        while pathlib.Path("gate").exists():
            pathlib.Path("blocked").touch()
            time.sleep(0.01)
        return 0, {reward}, True, False, {{}}
"""
PIPE_SOURCE = """
import json, sys
import helper

spaces = {"observations": 1, "actions": 2, "repeatable": True}
for line in sys.stdin:
    request = json.loads(line)
    if "open" in request:
        response = spaces
    elif "reset" in request:
        response = {"observation": 0}
    else:
        response = {"observation": 0, "reward": helper.get_reward(), "terminated": True}
    print(json.dumps(response), flush=True)
"""


def write_env(reward, name="env.py"):
    Path(name).write_text(ENV_SOURCE.format(reward=reward))


@pytest.fixture
def edited_experiment(run):
    """Two finished runs in out/ with return 1, whose environment now pays 2."""
    write_env(1)
    run("random", "env.py:Env", runs=2, episodes=1, out="out", **INLINE)
    write_env(2)


def test_resume_refuses_edited_code_and_names_both_flags(edited_experiment):
    with pytest.raises(OptionError, match=r"has changed.*--rerun-changed.*--accept-changes"):
        resume("out", runs=3, **INLINE)
    assert list_returns(load("out")) == [1, 1]


def test_accept_changes_keeps_runs_and_records_change(edited_experiment):
    results = resume("out", runs=3, accept_changes=True, **INLINE)
    assert list_returns(results) == [1, 1, 2]
    (change,) = load("out").configs[0].accepted_changes
    assert "its version was" in change
    assert list_returns(resume("out", runs=4, **INLINE)) == [1, 1, 2, 2]


def test_rerun_changed_replaces_all_runs(edited_experiment):
    assert list_returns(resume("out", runs=3, rerun_changed=True, **INLINE)) == [2, 2, 2]
    assert load("out").manifest.pending is None


def test_both_change_flags_are_refused(edited_experiment):
    with pytest.raises(OptionError, match="not both"):
        resume("out", rerun_changed=True, accept_changes=True)


def test_results_keep_each_version_of_source(edited_experiment):
    results = resume("out", runs=3, accept_changes=True, **INLINE)
    copies = [Path("out/source", name, "env.py") for name in results.configs[0].sources]
    assert [path.read_text() for path in copies] == [ENV_SOURCE.format(reward=r) for r in (1, 2)]


@pytest.mark.slow
def test_interrupted_rerun_keeps_old_results_and_continues_without_flag(edited_experiment):
    old_version = load("out").configs[0].environment.version
    Path("gate").touch()
    process = start_cli("resume", "out", "--rerun-changed", "--no-picture")
    wait_until(Path("blocked").exists)
    process.kill()
    wait_for_exit(process)
    Path("gate").unlink()
    assert list_returns(load("out")) == [1, 1]
    assert load("out").configs[0].environment.version == old_version
    assert list_returns(resume("out", **INLINE)) == [2, 2]


def test_failed_rerun_keeps_old_results(edited_experiment):
    write_env("1 // 0")
    with pytest.raises(IncompleteError, match="ZeroDivisionError"):
        resume("out", rerun_changed=True, **INLINE)
    assert list_returns(load("out")) == [1, 1]


def make_study(**environments):
    return {"runs": 1, "episodes": 1, "agents": {"random": {}}, "environments": environments}


def test_renamed_table_with_edited_code_is_detected():
    write_env(1)
    other = {"use": "room", "max_steps": 3}
    run_study(make_study(buggy={"use": "env.py:Env"}, other=other), out="out", **INLINE)
    write_env(2)
    edited_study = make_study(fixed={"use": "env.py:Env"}, other=other)
    with pytest.raises(OptionError, match="has changed"):
        resume("out", study=edited_study, **INLINE)
    assert load("out").configs[0].label == "random on buggy"
    results = resume("out", study=edited_study, rerun_changed=True, **INLINE)
    assert results.configs[0].label == "random on fixed"
    assert list_returns(results)[0] == 2


def test_rerun_changed_repeats_only_affected_configurations():
    write_env(1)
    write_env(5, "stable.py")
    study = make_study(edited={"use": "env.py:Env"}, stable={"use": "stable.py:Env"})
    run_study(study | {"episodes": 30}, out="out", **INLINE)
    write_env(2)
    # A run that was repeated would lose this marker.
    Path("out/episodes.csv").write_text(
        Path("out/episodes.csv").read_text().replace("\n1,0,29,1,5.0", "\n1,0,29,1,5.5")
    )
    results = resume("out", rerun_changed=True, **INLINE)
    assert list_returns(results) == [2] * 30 + [5] * 29 + [5.5]


def test_study_tables_that_differ_only_in_budget_resume():
    study = make_study(short={"use": "room", "steps": 3}, long={"use": "room", "steps": 5})
    run_study(study, out="out", picture=False)
    results = resume("out", study=study, runs=2, picture=False)
    assert_same_rows(results, run_study(study, runs=2, picture=False))


def test_edited_file_named_by_option_is_refused(run):
    Path("reward.txt").write_text("1")
    env = get_fault_case_spec("DataFileEnv")
    run("random", env, env_options={"path": "reward.txt"}, runs=2, episodes=1, out="out", **INLINE)
    Path("reward.txt").write_text("100")
    with pytest.raises(OptionError, match=r"reward\.txt was edited"):
        resume("out", runs=4, **INLINE)


def test_log_file_named_by_option_is_no_change(run):
    Path("log.txt").touch()
    source = ENV_SOURCE.format(reward="self.log.write('x')")
    source += "    def __init__(self, log):\n        self.log = open(log, 'a')\n"
    source += "    def close(self):\n        self.log.close()\n"
    Path("env.py").write_text(source)
    run(
        "random",
        "env.py:Env",
        env_options={"log": "log.txt"},
        runs=1,
        episodes=1,
        out="out",
        **INLINE,
    )
    assert len(resume("out", runs=2, **INLINE).runs) == 2


def write_pipe_program(reward):
    Path("program.py").write_text(PIPE_SOURCE)
    Path("helper.py").write_text(f"import random\ndef get_reward():\n    return {reward}\n")
    return f"pipe:{sys.executable} -B program.py"


def test_edited_helper_of_pipe_program_is_detected_by_replay(run):
    run("random", write_pipe_program(1), runs=2, episodes=2, out="out")
    assert len(resume("out", runs=3, picture=False).runs) == 3
    write_pipe_program(100)
    with pytest.raises(OptionError, match="a replay of run 2 gave other episodes"):
        resume("out", runs=4, picture=False)


@pytest.mark.parametrize("deleted", ["states", "metrics.csv"])
def test_finished_runs_of_unrepeatable_program_survive_deleted_files(run, deleted, caplog):
    env = write_pipe_program("random.random()")
    old_returns = list_returns(run("sarsa", env, runs=2, episodes=2, save_agents=True, out="out"))
    (shutil.rmtree if deleted == "states" else os.remove)(Path("out", deleted))
    results = resume("out", runs=3, picture=False)
    assert list_returns(results)[:4] == old_returns
    assert len(results.runs) == 3
    assert "kept as they are" in caplog.text


@pytest.fixture
def unseeded_results(run):
    env = get_fault_case_spec("UnseededEnv")
    return list_returns(run("random", env, runs=1, episodes=3, out="out", **INLINE))


def test_extension_of_unseeded_environment_keeps_its_rows(unseeded_results):
    with pytest.raises(OptionError, match="is not repeatable"):
        resume("out", episodes=4, **INLINE)
    assert list_returns(load("out")) == unseeded_results


def test_unseeded_environment_is_recorded_as_unrepeatable(unseeded_results):
    results = resume("out", runs=2, **INLINE)
    assert list_returns(results)[:3] == unseeded_results
    assert not results.configs[0].environment.repeatable


def test_upgraded_library_is_recorded_beside_old_version(run, caplog):
    path = run("random", "room", runs=1, steps=2).folder / "experiment.json"
    manifest = json.loads(path.read_text())
    current_version = manifest["versions"]["numpy"]
    manifest["versions"]["numpy"] = "1.26.0"
    path.write_text(json.dumps(manifest))
    versions = resume(path.parent, runs=2, picture=False).manifest.versions
    assert (versions["numpy"], versions["numpy (resumed)"]) == ("1.26.0", current_version)
    assert "numpy was 1.26.0" in caplog.text


@pytest.mark.slow
def test_resume_from_another_directory_names_original_one(run, tmp_path, monkeypatch):
    write_env(1, "relocated_env.py")
    directory = run("random", "relocated_env:Env", runs=1, episodes=1).folder
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with pytest.raises(OptionError, match=f"started from the directory {tmp_path}"):
        resume(directory, runs=2)


@pytest.mark.slow
def test_mistaken_extension_keeps_results_and_can_be_cancelled(run):
    Path("script.py").write_text(
        "import pathlib\n"
        "def train(env, total_steps):\n"
        "    env.reset()\n"
        "    for step in range(total_steps):\n"
        "        if step == 500:\n"
        "            pathlib.Path('extended').touch()\n"
        "        if any(env.step(0)[2:4]):\n"
        "            env.reset()\n"
    )
    original = run("script.py:train", "gym:CartPole-v1", runs=2, steps=100, out="out", **INLINE)
    episodes = original.episodes.tolist()
    process = start_cli("resume", "out", "--steps", 30_000_000, "--workers", 1, "--no-picture")
    wait_until(Path("extended").exists)
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGTERM)
    wait_for_exit(process)
    interrupted = load("out")
    assert interrupted.manifest.status == "interrupted"
    assert interrupted.configs[0].budget.steps == 100
    assert interrupted.episodes.tolist() == episodes
    cancelled = resume("out", steps=100, **INLINE)
    assert cancelled.manifest.status == "finished"
    assert cancelled.episodes.tolist() == episodes


def test_replay_accepts_unchanged_continuing_task(run):
    source = ENV_SOURCE.format(reward=1).replace("True, False", "False, False")
    Path("env.py").write_text(source + "    metadata = {'continuing': True}\n")
    run("random", "env.py:Env", runs=1, steps=1_500, out="out", **INLINE)
    assert list_returns(resume("out", runs=2, **INLINE)) == [1_500, 1_500]
