"""What a failure records, and that the commands which it suggests work."""

import multiprocessing
import os
import pty
import signal
import subprocess
import threading
from pathlib import Path

import gymnasium
import numba
import pytest
from gymnasium.wrappers import TransformReward

from rlwire.experiment import IncompleteError, load, resume, run_study
from rlwire.glue.errors import OptionError
from support import (
    RLWIRE,
    USER_COMPONENTS,
    count_rows,
    get_case_spec,
    get_error_line,
    run_cli,
    wait_until,
)
from support.cases import Walk

FAILING_SOURCE = """
def choose_action(observation):
    return 1 // 0

class Agent:
    def start(self, observation):
        return 1
    def step(self, reward, observation):
        return choose_action(observation)
    def end(self, reward):
        pass
"""
FLAGS = "--agent=agent.py:Agent", "--env=acrobot", "--steps=5", "--out=out", "--no-picture"


@pytest.mark.slow
def test_systematic_failure_stops_early_and_fixed_code_resumes():
    Path("agent.py").write_text(FAILING_SOURCE)
    failed = run_cli("run", *FLAGS, "--runs", 8, "--workers", 1)
    assert failed.returncode == 1
    assert get_error_line(failed).endswith("rlwire resume out")
    failures = load("out").failures
    assert [failure.run for failure in failures] == [0, 1, 2, 3]
    assert "in step" in failures[0].traceback
    assert "return 1 // 0" in failures[0].traceback

    Path("agent.py").write_text(FAILING_SOURCE.replace("1 // 0", "0"))
    assert resume("out", picture=False).runs["outcome"].tolist() == ["finished"] * 8
    assert not list(Path("out/failures").glob("*/*"))

    Path("agent.py").write_text(FAILING_SOURCE.replace("1 // 0", "2"))
    with pytest.raises(OptionError, match="has changed"):
        resume("out", runs=9)
    Path("agent.py").unlink()  # Finished runs do not need it.
    assert len(resume("out", picture=False).runs) == 8


@pytest.mark.slow
def test_debug_stops_at_breakpoint_and_shows_traceback():
    Path("agent.py").write_text(
        FAILING_SOURCE.replace("    return 1 //", "    breakpoint()\n    return 1 //")
    )
    result = run_cli("run", *FLAGS, "--debug", "--spawn", input="p 6 * 7\ncontinue\n")
    assert "(Pdb) 42" in result.stdout
    assert "in choose" in result.stderr
    assert result.stderr.splitlines()[-1].startswith("ZeroDivisionError")
    assert load("out").manifest.settings.runs == 1


def test_debug_resumes_failed_run_and_keeps_other_failures(run):
    with pytest.raises(IncompleteError) as failure:
        run(
            "sarsa",
            get_case_spec("RandomFailureWalk"),
            runs=30,
            episodes=50,
            in_process=True,
            out="out",
        )
    before = failure.value.results.failures
    assert len(before) > 1
    with pytest.raises(RuntimeError, match="did not converge"):
        resume("out", debug=True, picture=False)
    assert [(f.run, f.episode) for f in load("out").failures] == [(f.run, 49) for f in before]


def test_only_failing_lane_of_shared_session_fails(run):
    outcomes = []
    for lanes in (1, 40):
        with pytest.raises(IncompleteError) as failure:
            run(
                "sarsa",
                get_case_spec("RandomFailureWalk"),
                runs=40,
                episodes=50,
                lanes=lanes,
                in_process=True,
            )
        results = failure.value.results
        outcomes.append((results.runs.tolist(), results.episodes.tolist()))
    assert outcomes[0] == outcomes[1]


def test_constructor_failure_for_first_seed_costs_one_run(run):
    class LicensedAgent:
        def __init__(self, run):
            assert run != 0, "no licence"

        start = step = end = lambda *_: 0

    with pytest.raises(IncompleteError, match="no licence") as failure:
        run(LicensedAgent, "acrobot", runs=3, steps=2, in_process=True)
    assert failure.value.results.runs["outcome"].tolist() == ["failed", "finished", "finished"]
    assert failure.value.results.failures[0].episode is None


@pytest.mark.slow
def test_experiment_continues_after_terminal_closes(tmp_path):
    (gate := tmp_path / "gate").touch()
    Path("printing.py").write_text(
        FAILING_SOURCE.replace("return 1 // 0", "print('hello'); return 0")
    )
    env = f"{USER_COMPONENTS}:EpisodeLoggingEnv"
    flags = f"--agent printing.py:Agent --env {env} -Efile=trace -Egate=gate -Eat=1 --runs 2"
    controller_end, terminal = pty.openpty()
    command = [*RLWIRE, "run", *flags.split(), "--episodes", "3", "--out", "out", "--no-picture"]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        try:
            wait_until(lambda: Path("trace").exists())
            os.close(controller_end)
            process.send_signal(signal.SIGHUP)
        finally:
            gate.unlink()
    assert process.returncode == 0
    assert len(load("out").episodes) == 6


@pytest.mark.slow
def test_experiment_runs_without_standard_streams():
    env = get_case_spec("CloseErrorWalk")
    flags = "--agent=random", f"--env={env}", "--runs=2", "--episodes=2", "--out=out"
    assert run_cli("run", *flags, preexec_fn=lambda: os.closerange(0, 3)).returncode == 0
    assert count_rows(Path("out/episodes.csv")) == 4


def test_config_that_cannot_open_keeps_traceback_and_stops_no_other():
    def make_env_factory(reward):
        def make_env():
            assert reward, "nothing to pay"
            return TransformReward(gymnasium.make("CartPole-v1"), lambda _: reward)

        return make_env

    tables = {f"pays-{reward}": {"use": make_env_factory(reward)} for reward in (0, 1, 2)}
    study = {"runs": 1, "steps": 1, "agents": {"random": {}}, "environments": tables}
    with pytest.raises(IncompleteError, match="1 of 3 configurations") as failure:
        run_study(study, picture=False)
    results = failure.value.results
    assert results.episodes[["config", "return"]].tolist() == [(1, 1), (2, 2)]
    assert "nothing to pay" in results.failures[0].traceback


@pytest.mark.slow
def test_forking_simulator_that_crashes_on_close_loses_no_run(run, caplog):
    def run_simulator(connection):
        connection.send(numba.njit(lambda: 3)())
        threading.Event().wait()

    class ForkingEnv(Walk):
        def step(self, action):
            receiver, sender = multiprocessing.Pipe()
            child = multiprocessing.get_context("fork").Process(target=run_simulator, args=[sender])
            child.start()
            receiver.recv()
            child.terminate()
            child.join()
            return 0, child.exitcode, True, False, {}

        def close(self):
            os._exit(3)

    results = run("random", ForkingEnv, runs=1, episodes=1, timeout=60)
    assert results.episodes["return"].tolist() == [-signal.SIGTERM]
    assert "exited with status 3. That was on closing" in caplog.text
