import hashlib
import json
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rlwire.experiment
from rlwire.experiment import load, resume
from rlwire.glue import __version__
from rlwire.glue.errors import OptionError
from support import (
    FAULTY_SERVER,
    ROOT,
    assert_same_rows,
    count_rows,
    get_error_line,
    run_cli,
    start_cli,
    wait_for_exit,
    wait_until,
)

PAIR = "sarsa", "mountain-car"
LONG = {"runs": 40, "episodes": 100, "evaluate": 1}
LONG_FLAGS = "--agent sarsa --env mountain-car --runs 40 --episodes 100 --evaluate 1 --lanes 2"
SIGNALLING_SOURCE = """
import signal, sys
from gymnasium.envs.toy_text import FrozenLakeEnv

def send_sigterm(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("experiment.json"):
        open("terminated", "w").close()
        signal.raise_signal(signal.SIGTERM)

class Env(FrozenLakeEnv):
    def step(self, action):
        sys.addaudithook(send_sigterm)
        signal.raise_signal(signal.SIGINT)
"""


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """The results of the long experiment. Running it also caches its kernels."""
    directory = tmp_path_factory.mktemp("uninterrupted") / "out"
    return rlwire.experiment.run(*PAIR, out=directory, workers=1, picture=False, **LONG)


def start_long_experiment(directory):
    process = start_cli(
        "run", *LONG_FLAGS.split(), "--workers", 1, "--out", directory, "--no-picture"
    )
    wait_until(lambda: count_rows(directory / "runs.csv") >= 4)
    return process


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_interrupted_experiment_resumes_to_same_rows(uninterrupted, tmp_path, signal_number):
    process = start_long_experiment(tmp_path / "interrupted")
    for _ in range(20):  # Repeated signals must not interrupt the clean-up.
        process.send_signal(signal_number)
    result = wait_for_exit(process)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    if signal_number != signal.SIGKILL:
        assert "rlwire resume" in result.stderr
        assert load("interrupted").manifest.status == "interrupted"

    # A run that was repeated would lose this marker.
    table = tmp_path / "interrupted/episodes.csv"
    finished_run = load("interrupted").runs["run"][0]
    first_row = next(
        line for line in table.read_text().split() if line.startswith(f"0,{finished_run},")
    )
    table.write_text(table.read_text().replace(first_row, "0" + first_row, 1))
    assert_same_rows(resume("interrupted", picture=False), uninterrupted)
    assert "\n0" + first_row in table.read_text()
    assert count_rows(table) == 40 * 100


@pytest.mark.slow
def test_sigterm_during_cleanup_after_ctrl_c_leaves_status_interrupted():
    """The command gets Ctrl-C from its first step, and SIGTERM as it next replaces the manifest."""
    Path("signals.py").write_text(SIGNALLING_SOURCE)
    flags = "--agent=random", "--env=signals.py:Env", "--in-process", "--no-picture", "--out=out"
    result = run_cli("run", *flags)
    assert Path("terminated").exists()
    assert "Traceback" not in result.stderr
    assert load("out").manifest.status == "interrupted"


@pytest.mark.slow
def test_full_disk_loses_no_finished_run(uninterrupted):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    failed = run_cli("run", *LONG_FLAGS.split(), "--out", "full", preexec_fn=limit_file_size)
    assert "cannot write to full" in get_error_line(failed)
    assert 0 < len(load("full").runs) < 40
    assert_same_rows(resume("full", picture=False), uninterrupted)


@pytest.fixture
def finished_results(run):
    return run(*PAIR, runs=6, lanes=2, episodes=3, max_steps=50, evaluate=2, save_agents=True)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(fractions=st.tuples(*[st.floats(0, 1)] * 3))
def test_resume_repairs_truncated_tables(finished_results, tmp_path, fractions):
    directory = tmp_path / "truncated"
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(finished_results.folder, directory)
    for name, fraction in zip(("episodes", "evaluation", "runs"), fractions, strict=True):
        data = (directory / f"{name}.csv").read_bytes()
        (directory / f"{name}.csv").write_bytes(data[: int(fraction * len(data))])
    assert_same_rows(resume(directory, picture=False), finished_results)
    assert count_rows(directory / "episodes.csv") == 18


def test_missing_rows_are_an_error(finished_results):
    table = finished_results.folder / "episodes.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(OptionError, match="rlwire resume"):
        _ = load(finished_results.folder).episodes


def test_resume_adds_runs_to_finished_experiment(run):
    directory = run(*PAIR, runs=3, episodes=2).folder
    assert_same_rows(resume(directory, runs=7, picture=False), run(*PAIR, runs=7, episodes=2))
    with pytest.raises(OptionError, match="cannot shrink"):
        resume(directory, runs=2)


@pytest.mark.slow
def test_resume_refuses_changed_server(run, serve, shared, faulty_server, start_program):
    directory = run("random", shared("env", "acrobot"), runs=1, steps=3).folder
    before = (directory / "experiment.json").read_text()
    other_options = serve("env", "acrobot", "-E", "start=rest").address
    with pytest.raises(OptionError, match="its option start was random, and is now rest"):
        resume(directory, runs=2, env=other_options)
    with pytest.raises(OptionError, match="its name was acrobot, and is now faulty_server"):
        resume(directory, runs=2, env=faulty_server)
    assert (directory / "experiment.json").read_text() == before

    directory = run("random", faulty_server, runs=1, steps=3).folder
    with pytest.raises(OptionError, match="its version was"):
        resume(directory, runs=2, env=start_program(sys.executable, FAULTY_SERVER, 0, 2).address)


def test_second_controller_cannot_lock_directory(tmp_path):
    process = start_long_experiment(tmp_path / "busy")
    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(OptionError, match="another controller"):
            resume("busy")
    finally:
        process.kill()
        wait_for_exit(process)


def test_newer_format_is_refused(finished_results):
    path = finished_results.folder / "experiment.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(OptionError, match="needs a newer rlwire"):
        load(finished_results.folder)


def test_format_1_opens_whole(run):
    """The directory was written when the format was released. Never regenerate it."""
    directory = ROOT / "tests/experiment/format-1"
    stored = load(directory)
    assert (len(stored.episodes), len(stored.evaluation), len(stored.runs)) == (40, 4, 2)
    options = {"basis": "fourier", "order": 3}
    again = run(
        *PAIR, agent_options=options, runs=2, load=directory, evaluate_only=True, evaluate=2
    )
    assert abs(again.evaluation["steps"] - stored.evaluation["steps"]).max() <= 2


def test_format_1_resumes_with_recorded_options():
    before = load(shutil.copytree(ROOT / "tests/experiment/format-1", "old"))
    rows = before.episodes
    evaluation = before.evaluation
    for runs in (3, 4):
        resumed = resume("old", runs=runs, picture=False)
    assert (resumed.manifest.format, len(resumed.runs)) == (3, 4)
    assert resumed.episodes[: len(rows)].tolist() == rows.tolist()
    assert resumed.evaluation[: len(evaluation)].tolist() == evaluation.tolist()
    assert before.configs[0].agent.options.items() <= resumed.configs[0].agent.options.items()
    assert resumed.manifest.versions["rlwire"] == "0.1.0"
    assert resumed.manifest.versions["rlwire (resumed)"] == __version__


def test_format_1_resumes_with_unchanged_code_that_has_local_imports(run):
    source = b"from support.cases import Agent\nclass Mine(Agent): pass\n"
    Path("mine.py").write_bytes(source)
    file = (
        run("mine.py:Mine", "acrobot", runs=1, steps=5, in_process=True).folder / "experiment.json"
    )
    manifest = json.loads(file.read_text()) | {"format": 1}
    manifest["configs"][0]["agent"]["version"] = hashlib.sha256(source).hexdigest()[:12]
    file.write_text(json.dumps(manifest))
    flags = {"runs": 2, "in_process": True, "picture": False, "trust": True}
    Path("mine.py").write_bytes(source + b"# Edited.")
    with pytest.raises(OptionError, match="has changed"):
        resume(file.parent, **flags)
    Path("mine.py").write_bytes(source)
    assert len(resume(file.parent, **flags).runs) == 2


@pytest.mark.parametrize(
    ("user_options", "recorded_options", "expected"),
    [
        (
            {"basis": "pvf", "keep": "all"},
            {"basis": "pvf", "keep": "all"},
            {"basis": "pvf", "walk_filter": "all"},
        ),
        (
            {"schedule": "harmonic"},
            {"schedule": "harmonic", "alpha_steps": None, "epsilon_steps": None, "traces": "true"},
            {"schedule": "linear"},
        ),
    ],
    ids=["renamed_option", "constant_step_size"],
)
def test_format_2_agent_options_are_migrated(user_options, recorded_options, expected):
    directory = shutil.copytree(ROOT / "tests/experiment/format-2-interrupted", Path("old"))
    manifest = json.loads((directory / "experiment.json").read_text())
    manifest["configs"][0]["agent"] |= {"given": user_options, "options": recorded_options}
    (directory / "experiment.json").write_text(json.dumps(manifest))
    assert load(directory).configs[0].agent.given == expected
