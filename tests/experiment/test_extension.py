"""Resumed and extended experiments give the rows of uninterrupted ones."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest

from rlwire.experiment import IncompleteError, load, resume, run_study
from rlwire.glue.errors import OptionError
from support import (
    USER_COMPONENTS,
    assert_same_rows,
    get_case_spec,
    start_cli,
    wait_for_exit,
    wait_until,
)
from support.cases import Agent

LOGGING_ENV = f"{USER_COMPONENTS}:EpisodeLoggingEnv"
FREQUENT_SNAPSHOTS = {"snapshot_seconds": 0.001, "picture": False, "in_process": True}
ALL_OUTPUTS = {"runs": 1, "episodes": 40, "evaluate_every": 7, "evaluate": 1, "record": True}


def take_started_episodes():
    """Return the indices of the episodes that started since the last call."""
    indices = list(map(int, Path("trace").read_text().split()))
    Path("trace").unlink()
    return indices


@pytest.fixture
def failed_experiment(run):
    """Fail the one run in out/ in episode 35, and return the uninterrupted results."""
    Path("gate").touch()
    options = {"file": "trace", "gate": "gate", "at": 35, "raises": True}
    with pytest.raises(IncompleteError):
        run(
            "sarsa",
            LOGGING_ENV,
            env_options=options,
            out="out",
            **ALL_OUTPUTS,
            **FREQUENT_SNAPSHOTS,
        )
    Path("gate").unlink()
    uninterrupted = run(
        "sarsa", LOGGING_ENV, env_options=options, **ALL_OUTPUTS, **FREQUENT_SNAPSHOTS
    )
    take_started_episodes()
    return uninterrupted


def assert_same_run(results, uninterrupted):
    assert_same_rows(results, uninterrupted)
    np.testing.assert_array_equal(results.transitions(0), uninterrupted.transitions(0))


def test_killed_run_resumes_from_snapshot(run):
    Path("gate").touch()
    flags = (
        f"--agent sarsa --env {LOGGING_ENV} -Efile=trace -Egate=gate -Eat=35 --runs 1 --episodes 40"
    )
    flags += " --record --snapshot-seconds 0.001 --out out --no-picture"
    process = start_cli("run", *flags.split())
    wait_until(lambda: list(Path().glob("out/snapshots/*/*.snapshot")))
    wait_until(lambda: len(load("out", partial=True).episodes) > 1)
    process.kill()
    wait_for_exit(process)
    Path("gate").unlink()
    take_started_episodes()
    resumed = resume("out", picture=False)
    assert take_started_episodes()[0] > 0
    options = {"file": "trace"}
    flags = {"runs": 1, "episodes": 40, "record": True}
    assert_same_run(
        resumed, run("sarsa", LOGGING_ENV, env_options=options, **flags, **FREQUENT_SNAPSHOTS)
    )


@pytest.mark.slow
def test_run_of_served_python_environment_resumes_from_snapshot(run, serve):
    Path("gate").touch()
    env = serve(
        "env", LOGGING_ENV, "-Efile=trace", "-Egate=gate", "-Eat=35", "-Eraises=true"
    ).address
    with pytest.raises(IncompleteError):
        run("random", env, runs=1, episodes=40, snapshot_seconds=0.001, out="out")
    Path("gate").unlink()
    take_started_episodes()
    resumed = resume("out", picture=False)
    assert take_started_episodes()[0] > 0
    assert_same_rows(resumed, run("random", env, runs=1, episodes=40))


@pytest.mark.slow
def test_failed_run_resumes_with_sorted_tables(failed_experiment):
    for table in Path("out").glob("e*.csv"):
        header, *lines = table.read_text().splitlines(keepends=True)
        table.write_text("".join([header, *reversed(lines)]))
    assert_same_run(resume("out", **FREQUENT_SNAPSHOTS), failed_experiment)
    assert take_started_episodes()[0] > 0


@pytest.mark.parametrize("damaged", ["snapshots/*/*", "episodes.csv", "transitions/*/*"])
@pytest.mark.slow
def test_run_with_damaged_files_restarts_from_seed(failed_experiment, damaged):
    (path,) = Path("out").glob(damaged)
    path.write_bytes(path.read_bytes()[:150])
    assert_same_run(resume("out", **FREQUENT_SNAPSHOTS), failed_experiment)
    assert take_started_episodes()[0] == 0


def test_notice_names_pair_without_snapshots(run, faulty_server, caplog):
    for env in (f"{USER_COMPONENTS}:UnpicklableEnv", faulty_server, "acrobot"):
        caplog.clear()
        run("random", env, runs=2, episodes=1, max_steps=3, in_process=True)
        assert caplog.text.count("start again from its seed") == (env != "acrobot")


def test_extension_resumes_from_last_snapshot(run):
    flags = (
        ALL_OUTPUTS | {"env_options": {"file": "trace"}, "save_agents": True} | FREQUENT_SNAPSHOTS
    )
    run("sarsa", LOGGING_ENV, out="out", **flags | {"episodes": 10})
    take_started_episodes()
    extended = resume("out", episodes=16, **FREQUENT_SNAPSHOTS)
    started_episodes = take_started_episodes()
    # First come the episodes of the replay that checks for changes, whose length depends on speed.
    replay_length = next(
        index for index, episode in enumerate(started_episodes) if episode != index or index == 10
    )
    assert min(started_episodes[replay_length:]) >= 5
    uninterrupted = run("sarsa", LOGGING_ENV, **flags | {"episodes": 16})
    assert_same_run(extended, uninterrupted)
    assert extended.state(0) == uninterrupted.state(0)


@pytest.mark.parametrize("seconds", [0, 0.001])
@pytest.mark.parametrize(
    ("agent", "env"),
    [("sarsa", "mountain-car"), ("ibp-v", "random-chain"), ("sarsa", "gym:CartPole-v1")],
)
def test_step_budget_extends_with_or_without_snapshots(run, agent, env, seconds):
    directory = run(agent, env, runs=3, steps=700, snapshot_seconds=seconds).folder
    extended = resume(directory, steps=1500, runs=4, picture=False)
    assert_same_rows(extended, run(agent, env, runs=4, steps=1500))


@pytest.mark.parametrize("budget", [{"episodes": 2}, {"steps": 5000}], ids=str)
def test_budget_cannot_shrink_or_change_unit(run, budget):
    before = run("sarsa", "acrobot", runs=2, episodes=3, out="out")
    with pytest.raises(OptionError, match="can only get more episodes"):
        resume("out", **budget)
    assert_same_rows(load("out"), before)


def test_edited_study_adds_new_configurations(caplog):
    def write_study(alphas, episodes=9):
        Path("study.toml").write_text(
            f"runs = 5\nepisodes = {episodes}\n[agents.sarsa]\ngrid = {{ alpha = {alphas} }}\n"
            f"[environments.own]\nuse = '{LOGGING_ENV}'\noptions = {{ file = 'trace' }}\n"
        )

    write_study([0.1])
    run_study("study.toml", runs=2, episodes=3, out="out", **FREQUENT_SNAPSHOTS)
    take_started_episodes()
    write_study([0.5, 0.1])
    resume("out", **FREQUENT_SNAPSHOTS)
    assert "--study" in caplog.text
    merged = resume("out", study="study.toml", **FREQUENT_SNAPSHOTS)
    # The flags still apply. Only one replay, and the new configuration's two runs, are executed.
    assert take_started_episodes() == [0, 1, 2] * 3
    assert [config.swept["agent.alpha"] for config in merged.configs] == [0.1, 0.5]
    assert Path("out/study.toml").read_text() == Path("study.toml").read_text()

    write_study([0.1, 0.5], episodes=4)
    assert_same_rows(
        resume("out", study="study.toml", **FREQUENT_SNAPSHOTS),
        run_study("study.toml", runs=2, **FREQUENT_SNAPSHOTS),
    )


@pytest.mark.slow
def test_sampling_steps_count_once_for_restarted_run(run):
    flags = {"runs": 2, "steps": 10, "agent_options": {"basis": "pvf", "graph": "samples"}}
    before = run("td", "random-chain", out="out", **flags).configs[0].sampling_steps
    assert before > 0
    assert resume("out", steps=20, picture=False).configs[0].sampling_steps == before
    assert resume("out", runs=4, picture=False).configs[0].sampling_steps == 2 * before


def test_extension_of_unrepeatable_runs_is_refused(run):
    gymnasium.register("Rig-v0", "gymnasium.envs.toy_text:FrozenLakeEnv", nondeterministic=True)
    try:
        before = run("random", "gym:Rig-v0", runs=1, episodes=2, out="out").episodes
        with pytest.raises(OptionError, match="would discard its rows"):
            resume("out", episodes=3)
    finally:
        del gymnasium.registry["Rig-v0"]
    np.testing.assert_array_equal(load("out").episodes, before)


def test_extension_restarts_agent_that_reads_total_steps(run):
    class WarmupAgent(Agent):
        def __init__(self, total_steps):
            self.remaining_warmup_steps = total_steps // 10

        def start(self, observation):
            self.remaining_warmup_steps -= 1
            return int(self.remaining_warmup_steps < 0)

    flags = {"runs": 1, "snapshot_seconds": 1e-9, "in_process": True}
    directory = run(WarmupAgent, get_case_spec("Walk"), steps=600, **flags).folder
    assert list(directory.glob("snapshots/*/*"))
    extended = resume(directory, steps=900, agent=WarmupAgent, picture=False, **flags)
    assert_same_rows(extended, run(WarmupAgent, get_case_spec("Walk"), steps=900, **flags))
