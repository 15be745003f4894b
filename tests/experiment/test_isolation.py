"""Users' code gives the right rows with default settings, in every kind of process."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from rlwire.experiment import IncompleteError, load, run_study
from rlwire.glue.errors import OptionError
from rlwire.glue.loop.plan import PlannedRun
from rlwire.glue.options import format_option
from rlwire.glue.process.child import count_cores
from support import (
    USER_COMPONENTS,
    assert_same_rows,
    get_case_spec,
    get_fault_case_spec,
    list_returns,
    run_cli,
    start_cli,
    wait_for_exit,
    wait_until,
)
from support.processes import has_exited, list_descendant_pids

slow = pytest.mark.slow

COUNTER_ENV = """
import itertools, gymnasium as gym

COUNTER = itertools.count(1)

class Env(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(1)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, next(COUNTER), True, False, {}
"""
STATEFUL_AGENT = """
import tables
step_count = 0

class Agent:
    observations = []
    def __init__(self):
        import late
        late.count += 1
        self.is_stale = step_count + len(self.observations) + len(tables.Q) + late.count - 1
    def start(self, observation):
        global step_count
        step_count += 1
        self.observations.append(observation)
        tables.Q[observation] = 1
        return int(not self.is_stale)
    def step(self, reward, observation):
        return self.start(observation)
    def end(self, reward):
        pass
"""
SCRIPT = """
import pickle
import gymnasium as gym, numpy as np
from rlwire.experiment import run

RNG = np.random.default_rng(0)
count = 0

class Task(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(1)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        global count
        count += 1
        return 0, count + RNG.random(), True, False, {}

class Table:
    pass

class Learner:
    def __init__(self):
        self.table = Table()
        self.key = hash(b"state")
    def start(self, observation):
        return 0
    step = end = lambda *_: 0
    def get_state(self):
        return pickle.dumps([self.table, self.key])
    def set_state(self, state):
        self.table, key = pickle.loads(state)
        assert key == self.key

flags = dict(runs=3, episodes=2, picture=False, spawn=False)
run(Learner, Task, save_agents=True, out="first", **flags)
run(Learner, Task, load="first", out="second", **flags)
"""


@pytest.fixture(
    params=["worker", *(pytest.param(mode, marks=slow) for mode in ("spawn", "server"))]
)
def run_in_each_mode(request, run, serve):
    """`run`, with the user's component in a worker, a spawned server or a standalone server."""

    def run_in_mode(agent, env, **flags):
        if request.param == "server" and ".py:" in agent:
            agent = serve("agent", agent).address
        elif request.param == "server":
            options = flags.pop("env_options", {})
            arguments = [f"-E{name}={format_option(value)}" for name, value in options.items()]
            env = serve("env", env, *arguments).address
        return run(agent, env, spawn=request.param == "spawn", **flags)

    return run_in_mode


@pytest.fixture
def pid_env():
    """An environment class that cannot be imported, and whose reward is its process id."""

    class CustomSpace(gymnasium.spaces.Discrete):
        pass

    class PidEnv(gymnasium.Env):
        observation_space = CustomSpace(1)
        action_space = CustomSpace(1)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, os.getpid(), True, False, {}

    return PidEnv


@pytest.fixture
def unpicklable_env():
    lock = threading.Lock()
    return lambda: lock and gymnasium.make("CartPole-v1")


def test_global_counter_restarts_in_each_run(run_in_each_mode):
    env = get_fault_case_spec("Env", "global_counter")
    results = run_in_each_mode("random", env, runs=3, episodes=2)
    assert list_returns(results) == [1, 2] * 3
    assert results.configs[0].isolated


@slow
def test_counter_in_installed_package_restarts_in_each_run(run_in_each_mode, monkeypatch, tmp_path):
    (site_directory := tmp_path / "site-packages").mkdir()
    (site_directory / "counter_package.py").write_text(COUNTER_ENV)
    monkeypatch.syspath_prepend(site_directory)
    monkeypatch.setenv("PYTHONPATH", str(site_directory))
    results = run_in_each_mode("random", "counter_package:Env", runs=3, episodes=2)
    assert list_returns(results) == [1, 2] * 3


@slow
def test_global_counter_restarts_in_each_run_on_dask(run):
    from distributed import LocalCluster

    env = get_fault_case_spec("Env", "global_counter")
    with LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster:
        assert list_returns(run("random", env, runs=3, episodes=2, dask=cluster)) == [1, 2] * 3


@slow
def test_thread_ends_with_its_run(run_in_each_mode):
    results = run_in_each_mode("random", get_fault_case_spec("SensorThreadEnv"), runs=4, episodes=1)
    assert list_returns(results) == [1] * 4


def test_detached_process_ends_with_its_run(run_in_each_mode, tmp_path):
    pid_file = tmp_path / "pids"
    env = f"{USER_COMPONENTS}:DetachedProcessEnv"
    results = run_in_each_mode(
        "random", env, env_options={"file": str(pid_file)}, runs=3, episodes=1
    )
    assert list_returns(results) == [0] * 3
    assert all(has_exited(int(pid)) for pid in pid_file.read_text().split())


@slow
@pytest.mark.parametrize("flags", [[], ["--spawn"]], ids=["worker", "spawn"])
def test_detached_process_ends_when_controller_is_killed(flags):
    components = [
        "--agent",
        "random",
        "--env",
        f"{USER_COMPONENTS}:DetachedProcessEnv",
        "-Efile=pids",
    ]
    budget = ["--runs", 1, "--steps", 10**9]
    controller = start_cli("run", *components, *budget, "--out", "out", "--no-picture", *flags)
    # The first process belongs to the preflight.
    wait_until(lambda: Path("pids").exists() and len(Path("pids").read_text().split()) == 2, 120)
    pids = [*map(int, Path("pids").read_text().split()), *list_descendant_pids(controller.pid)]
    controller.kill()
    wait_for_exit(controller)
    wait_until(lambda: all(map(has_exited, pids)))


@slow
def test_module_and_class_variables_do_not_reach_next_run(run):
    Path("stateful.py").write_text(STATEFUL_AGENT)
    Path("tables.py").write_text(
        "import ctypes, threading\n"
        "LOCK, LIBRARY, BUFFER = threading.Lock(), ctypes.CDLL(None), (ctypes.c_double * 3)()\n"
        "Q = {}"
    )
    Path("late.py").write_text("count = 0")
    results = run("stateful.py:Agent", get_case_spec("Walk"), runs=3, episodes=1)
    assert list_returns(results) == [-10] * 3


@slow
def test_import_of_one_configuration_does_not_affect_another():
    Path("shared_counter.py").write_text(COUNTER_ENV)
    Path("advanced.py").write_text("from shared_counter import *\nnext(COUNTER)")
    Path("study.toml").write_text(
        'runs = 2\nepisodes = 1\n[agents.random]\nuse = "random"\n'
        '[environments.advanced]\nuse = "advanced.py:Env"\n'
        '[environments.plain]\nuse = "shared_counter.py:Env"\n'
    )
    assert list_returns(run_study("study.toml", workers=1, picture=False)) == [2, 2, 1, 1]


@slow
def test_warning_is_shown_once_for_all_runs(run, capfd):
    source = COUNTER_ENV.replace("return 0, {}", "warnings.warn('slow solver'); return 0, {}")
    Path("warning_env.py").write_text("import warnings" + source)
    run("random", "warning_env.py:Env", runs=3, episodes=1)
    assert capfd.readouterr().err.count("UserWarning: slow solver") == 1


@slow
def test_file_with_relative_import_runs(run):
    Path("package").mkdir()
    Path("package/counter.py").write_text(COUNTER_ENV)
    Path("package/main.py").write_text("from .counter import Env")
    assert list_returns(run("random", "package/main.py:Env", runs=2, episodes=2)) == [1, 2] * 2


@slow
def test_singleton_simulator_matches_ordinary_environment(run_in_each_mode, run, tmp_path, caplog):
    flags = {"runs": 5, "episodes": 3, "evaluate": 2, "save_agents": True}
    options = {"file": str(tmp_path / "instances")}
    env = f"{USER_COMPONENTS}:SingletonSimulator"
    results = run_in_each_mode("sarsa", env, env_options=options, **flags)
    assert_same_rows(
        results, run("sarsa", f"{USER_COMPONENTS}:DecayingRewardEnv", in_process=True, **flags)
    )
    assert (len(results.episodes), len(results.evaluation)) == (15, 10)
    # Evaluation starts from the state in which training left the environment.
    assert results.evaluation["return"].max() < -400 < results.episodes["return"].min()
    assert results.state(1)
    assert "already exited" in caplog.text

    pids, live_counts = np.loadtxt(tmp_path / "instances", int).T
    assert len(set(pids)) >= 5
    assert set(live_counts) == {1}
    assert os.getpid() not in pids


@slow
def test_global_generators_are_independent_of_worker_count(run_in_each_mode, run):
    components = (get_case_spec("GlobalSeedAgent"), "mountain-car")
    flags = {"runs": 4, "steps": 20, "record": True}
    results = run_in_each_mode(*components, workers=2, **flags)
    actions, expected_actions = (
        [experiment.transitions(run_index)["action"].tolist() for run_index in range(4)]
        for experiment in (results, run(*components, in_process=True, **flags))
    )
    assert actions == expected_actions
    assert actions[0] != actions[1]
    assert results.configs[0].agent.repeatable


def test_exception_nan_or_crash_fails_only_its_run(run_in_each_mode, run):
    modes_by_run = {1: "raise", 3: "nan", 4: "crash"}
    flags = {"runs": 6, "episodes": 4}
    modes_by_seed = {
        str(PlannedRun.from_seed(0, run_index).environment_seed): mode
        for run_index, mode in modes_by_run.items()
    }
    options = {"failure_modes": modes_by_seed}
    with pytest.raises(IncompleteError) as caught:
        run_in_each_mode("sarsa", f"{USER_COMPONENTS}:FailingEnv", env_options=options, **flags)
    results = caught.value.results
    locations = [(failure.run, failure.seed, failure.episode) for failure in results.failures]
    assert locations == [(run_index, 0, 2) for run_index in modes_by_run]
    exception, nan_reward, crash = results.failures
    assert "did not converge" in exception.cause
    assert "nan" in nan_reward.cause
    assert "user_components.py" in exception.traceback
    assert "user_components.py" in crash.traceback
    expected = run("sarsa", f"{USER_COMPONENTS}:Corridor", in_process=True, **flags).episodes
    is_finished = ~np.isin(expected["run"], list(modes_by_run))
    np.testing.assert_array_equal(results.episodes, expected[is_finished])


@slow
def test_hang_fails_only_its_run(run_in_each_mode, tmp_path):
    flags = {"env_options": {"file": str(tmp_path / "hung")}, "runs": 3, "episodes": 4}
    with pytest.raises(IncompleteError, match=r"\b3 s") as caught:
        run_in_each_mode("random", f"{USER_COMPONENTS}:HangingEnv", timeout=3, **flags)
    assert caught.value.results.runs["outcome"].tolist() == ["failed", "finished", "finished"]
    assert caught.value.results.failures[0].episode == 2


@slow
def test_run_is_retried_after_exit_status_15(run):
    kill_once = "if not os.path.exists('killed'): open('killed', 'w').close(); os._exit(15)"
    source = COUNTER_ENV.replace("return 0, next", f"{kill_once}\n        return 0, next")
    Path("killed_env.py").write_text("import os" + source)
    assert list_returns(run("random", "killed_env.py:Env", runs=1, episodes=2)) == [1, 2]
    assert Path("killed").exists()


@slow
def test_agent_that_returns_nan_has_diverged(run_in_each_mode):
    runs = run_in_each_mode(
        get_case_spec("DivergingAgent"), "gym:Pendulum-v1", runs=10, episodes=2
    ).runs
    assert set(runs["outcome"]) == {"finished", "diverged"}


@slow
def test_slow_runs_do_not_share_steps_or_timeout(run_in_each_mode):
    results = run_in_each_mode(
        "random", f"{USER_COMPONENTS}:LatencyEnv", runs=8, episodes=1, timeout=2
    )
    assert len(results.episodes) == 8
    assert sum(list_returns(results)) > 4  # If the runs were lanes, only one would be on time.


@slow
@pytest.mark.skipif(count_cores() < 2, reason="needs two cores")
def test_slow_job_uses_one_single_threaded_worker_per_core(run, tmp_path):
    (directory := tmp_path / "barrier").mkdir()
    options = {"directory": str(directory)}
    run(
        "random",
        f"{USER_COMPONENTS}:BarrierEnv",
        env_options=options,
        runs=2,
        episodes=1,
        workers=None,
    )
    assert [file.read_text() for file in directory.iterdir()] == ["1", "1"]


@slow
def test_runs_are_serialized_if_only_one_instance_can_exist(run, tmp_path, caplog):
    options = {"file": str(tmp_path / "licence")}
    results = run(
        "random", f"{USER_COMPONENTS}:LicensedEnv", env_options=options, episodes=1, workers=2
    )
    assert results.runs["outcome"].tolist() == ["finished"] * 10
    assert "execute serially" in caplog.text


@slow
def test_lanes_share_one_process(run, tmp_path):
    options = {"file": str(tmp_path / "instances")}
    run(
        "random", f"{USER_COMPONENTS}:InstanceCountingEnv", env_options=options, lanes=5, episodes=1
    )
    _, live_counts = np.loadtxt(tmp_path / "instances", int).T
    assert live_counts.max() == 5


@slow
def test_shareable_class_reuses_its_process(run, pid_env):
    pid_env.shareable = True
    assert len(set(list_returns(run("random", pid_env, runs=3, episodes=1, lanes=1)))) == 1


@pytest.mark.parametrize("spawn", [False, pytest.param(True, marks=slow)])
def test_local_class_gets_new_process_per_run(run, pid_env, spawn):
    pids = list_returns(run("random", pid_env, runs=3, episodes=1, spawn=spawn))
    assert len(set(pids) - {os.getpid()}) == 3


@slow
@pytest.mark.parametrize("spawn", [False, True])
def test_local_gym_registration_gets_new_process_for_each_run(run, pid_env, monkeypatch, spawn):
    registration = gymnasium.envs.registration.EnvSpec("Pid-v0", pid_env)
    monkeypatch.setitem(gymnasium.registry, registration.id, registration)
    pids = list_returns(run("random", "gym:Pid-v0", runs=3, episodes=1, spawn=spawn))
    assert len(set(pids) - {os.getpid()}) == 3


def test_in_process_runs_share_calling_process_and_are_recorded_as_not_isolated(run, pid_env):
    results = run("random", pid_env, runs=2, episodes=1, in_process=True)
    assert list_returns(results) == [os.getpid()] * 2
    assert not results.configs[0].isolated


def test_unpicklable_code_raises_error_that_names_in_process(run, unpicklable_env):
    with pytest.raises(OptionError, match=r"cannot be pickled.*in_process=True"):
        run("random", unpicklable_env, runs=2, episodes=1)


def test_unpicklable_code_runs_in_process(run, unpicklable_env):
    assert len(run("random", unpicklable_env, runs=2, episodes=1, in_process=True).episodes) == 2


@slow
@pytest.mark.parametrize("flags", [[], ["--spawn"]], ids=["worker", "spawn"])
def test_experiment_runs_code_as_it_was_at_start(tmp_path, flags):
    """The first run edits both files, and then kills its process and its template."""
    (tmp_path / "reward.py").write_text("REWARD = 1.0\n")
    (tmp_path / "task.py").write_text(
        "import os, pathlib, gymnasium as gym\n"
        "class Task(gym.Env):\n"
        "    observation_space = action_space = gym.spaces.Discrete(1)\n"
        "    def reset(self, *, seed=None, options=None):\n"
        "        return 0, {}\n"
        "    def step(self, action):\n"
        "        if 'REWARD = 1' in pathlib.Path('reward.py').read_text():\n"
        "            pathlib.Path('reward.py').write_text('REWARD = -22.0')\n"
        "            pathlib.Path('task.py').write_text('broken (')\n"
        "            os.kill(os.getppid(), 9)\n"
        "            os.kill(os.getpid(), 9)\n"
        "        from reward import REWARD\n"
        "        return 0, REWARD, True, False, {}\n"
    )
    components = ["--agent", "random", "--env", "task.py:Task"]
    budget = ["--runs", 3, "--episodes", 1]
    result = run_cli("run", *components, *budget, "--out", "out", "--no-picture", *flags)
    assert list_returns(load("out")) == [1, 1, 1], result.stderr


@slow
def test_traceback_shows_line_of_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.replace("count += 1", "count += 1 // 0"))
    assert subprocess.run([sys.executable, "script.py"], capture_output=True).returncode == 1
    assert "count += 1 // 0" in load("first").failures[0].traceback


@slow
@pytest.mark.parametrize("spawn", [False, True])
def test_script_globals_pickles_and_hashes_are_consistent_across_processes(spawn):
    script = SCRIPT.replace("spawn=False", f"spawn={spawn}")
    subprocess.run([sys.executable, "-c", script], check=True)
    returns = load("first").episodes["return"]
    assert returns.astype(int).tolist() == [1, 2] * 3
    assert len(set(returns)) == 6
    # A loaded agent trains on new seeds, which change only the fractional part.
    assert load("second").episodes["return"].astype(int).tolist() == [1, 2] * 3
