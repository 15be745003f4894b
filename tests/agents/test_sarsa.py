"""Sarsa(λ), Expected Sarsa(λ) and Q(λ), against reference implementations and worked numbers."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED, Task
from support import PAPER, ROOT
from support.builtin_sessions import get_metric_values, get_table_values, open_agent, step_agent

EXAMPLES = ROOT / "examples/python"
SarsaLambda = runpy.run_path(EXAMPLES / "numpy_sarsa.py")["SarsaLambda"]


def open_sarsa(observation_space, action_count, name="sarsa", **options):
    task = Task(observation_space, spaces.Discrete(action_count))
    return open_agent(name, task, **PAPER | options)


@settings(max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    name=st.sampled_from(["sarsa", "expected-sarsa", "q-learning"]),
    traces=st.sampled_from(["accumulating", "replacing", "true-online"]),
    space=st.sampled_from([spaces.Box(-1, 3, (3,), np.float64), spaces.Discrete(12)]),
    precision=st.sampled_from(["single", "double"]),
    trace_decay=st.sampled_from([0, 0.3, 0.9, 1]),
    gamma=st.sampled_from([0, 0.8, 1]),
    sharing=st.sampled_from([0, 0.5]),
    action_count=st.integers(1, 4),
)
@pytest.mark.slow
def test_kernel_matches_numpy_reference(
    seed, name, traces, space, precision, trace_decay, gamma, sharing, action_count
):
    if name == "q-learning" or traces == "replacing":  # Rounding could flip their comparisons.
        precision = "double"
    options = {"alpha": 0.005, "epsilon": 0.2, "gamma": gamma, "traces": traces, "sharing": sharing}
    if space.shape:
        options["order"] = 2
    agent = open_sarsa(
        space, action_count, name, precision=precision, **options | {"lambda": trace_decay}
    )
    reference = SarsaLambda(
        space, spaces.Discrete(action_count), None, trace_decay=trace_decay, target=name, **options
    )
    rng = np.random.default_rng(seed)
    space.seed(seed)
    observations = [space.sample() for _ in range(300)]
    step_type = FIRST
    for observation in observations:
        reward = 0 if step_type == FIRST else rng.normal()
        action = step_agent(agent, step_type, reward, observation)
        reference.choose = lambda q, action=action: action
        if step_type == FIRST:
            reference.start(observation)
        elif step_type == TERMINATED:
            reference.end(reward)
        else:
            reference.step(reward, observation)
        next_type = rng.choice([MID, FIRST, TERMINATED, TRUNCATED], p=[0.97, 0.01, 0.01, 0.01])
        step_type = FIRST if step_type in (TERMINATED, TRUNCATED) else next_type
    tolerance = 1e-11 if precision == "double" else 2e-5
    actual = agent.values(0, agent.task.observations.stack(observations, "observation"))
    expected = [reference.values(observation) for observation in observations]
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
def test_numpy_sarsa_example_learns_mountain_car(run):
    results = run(f"{EXAMPLES}/numpy_sarsa.py:SarsaLambda", "mountain-car", runs=1, episodes=10)
    assert results.episodes["steps"][-3:].mean() < 300


@pytest.mark.slow
def test_numpy_ibp_example_learns_random_chain(run):
    results = run(
        f"{EXAMPLES}/numpy_prediction.py:IbpV",
        "random-chain",
        agent_options={"alpha": 0.01},
        env_options={"states": 30, "features": 20},
        runs=1,
        steps=15_000,
        checkpoints=1,
    )
    assert get_metric_values(results, "eta")[-1] < 0.5


@pytest.mark.parametrize("traces", ["accumulating", "true-online"])
@pytest.mark.parametrize(
    ("schedule", "expected_alphas"),
    [("linear", [0.5, 0.3, 0.1, 0.1]), ("harmonic", [0.5, 1.1 / 3, 0.3, 0.26])],
)
def test_step_size_follows_schedule(traces, schedule, expected_alphas):
    options = {"alpha": 0.5, "alpha_end": 0.1, "alpha_steps": 2, "schedule": schedule}
    agent = open_sarsa(spaces.Discrete(4), 1, traces=traces, **options)
    for state in range(4):
        step_agent(agent, FIRST, 0, state)
        step_agent(agent, TERMINATED, 1, state)
    np.testing.assert_allclose(get_table_values(agent)[:, 0], expected_alphas, rtol=1e-6)


def test_epsilon_follows_schedule():
    agent = open_sarsa(spaces.Discrete(1), 2, epsilon=1, epsilon_steps=2_000, gamma=0)
    actions = [step_agent(agent, FIRST, 0, 0)]
    for _ in range(2_500):
        actions.append(step_agent(agent, MID, reward=actions[-1], observation=0))
    suboptimal_rates = 1 - np.mean(np.reshape(actions[1:], (5, 500)), axis=1)
    np.testing.assert_allclose(suboptimal_rates[:4], [0.4375, 0.3125, 0.1875, 0.0625], atol=0.07)
    assert suboptimal_rates[4] == 0


@pytest.mark.parametrize(("step_type", "expected_value"), [(TRUNCATED, 10), (TERMINATED, 1)])
def test_truncation_bootstraps_and_termination_does_not(step_type, expected_value):
    agent = open_sarsa(spaces.Discrete(2), 1, basis="tabular", alpha=1, gamma=0.9)
    step_agent(agent, FIRST, 0, 1)
    step_agent(agent, TERMINATED, 10, 1)  # This sets Q(1) to 10.
    step_agent(agent, FIRST, 0, 0)
    step_agent(agent, step_type, 1, 1)
    np.testing.assert_allclose(get_table_values(agent)[:, 0], [expected_value, 10])


def test_terminal_update_applies_to_whole_trace():
    options = {"basis": "tabular", "alpha": 0.1, "gamma": 0.9, "lambda": 1}
    agent = open_sarsa(spaces.Discrete(3), 1, **options)
    for timestep in [(FIRST, 0, 0), (MID, 0, 1), (MID, 0, 2), (TERMINATED, 1, 2), (FIRST, 0, 0)]:
        step_agent(agent, *timestep)
    np.testing.assert_allclose(get_table_values(agent)[:, 0], [0.081, 0.09, 0.1], rtol=1e-6)


def test_ties_are_broken_uniformly():
    agent = open_sarsa(spaces.Discrete(1), 3, basis="tabular")
    counts = np.bincount([step_agent(agent, FIRST, 0, 0) for _ in range(3_000)])
    assert np.abs(counts - 1_000).max() < 100  # Four standard deviations.


def test_random_action_may_be_greedy_action():
    agent = open_sarsa(spaces.Discrete(1), 4, basis="tabular", epsilon=0.4)
    greedy_action = step_agent(agent, FIRST, 0, 0)
    step_agent(agent, TERMINATED, 1, 0)
    actions = np.array([step_agent(agent, FIRST, 0, 0) for _ in range(3_000)])
    assert np.mean(actions == greedy_action) == pytest.approx(0.7, abs=0.035)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "order", "expected_mean", "expected_final_mean"),
    [
        ("mountain-car", 3, 535, 191),
        ("mountain-car", 5, 529, 179),
        ("acrobot", 3, 197, 112),
        ("acrobot", 5, 177, 128),
        ("acrobot", 7, 221, 167),
    ],
)
def test_learning_matches_independent_implementation(
    run, env, order, expected_mean, expected_final_mean
):
    """The expected steps are also means over 200 runs, so they have a similar standard error."""
    results = run("sarsa", env, agent_options=PAPER | {"order": order}, runs=200, episodes=20)
    steps = results.episodes["steps"].reshape(200, 20)
    comparisons = [(expected_mean, steps.mean(1)), (expected_final_mean, steps[:, 15:].mean(1))]
    for expected, run_means in comparisons:
        standard_error = run_means.std(ddof=1) * np.sqrt(2 / 200)
        assert abs(run_means.mean() - expected) < 3 * standard_error + 0.5


@pytest.mark.slow
def test_diverged_run_does_not_affect_other_lanes(run):
    flags = {"agent_options": PAPER | {"order": 3, "alpha": 0.4}, "runs": 30, "steps": 5_000}
    results = run("sarsa", "mountain-car", **flags)
    diverged_runs = results.runs["run"][results.runs["outcome"] == "diverged"]
    assert 0 < len(diverged_runs) < 30
    episodes = results.episodes
    assert sorted(episodes["run"][episodes["outcome"] == "diverged"]) == sorted(diverged_runs)
    np.testing.assert_array_equal(episodes, run("sarsa", "mountain-car", lanes=1, **flags).episodes)


DOCUMENTED_CHANGE_PROGRAM = """
from gymnasium import spaces
from rlwire.glue.task import FIRST, TERMINATED, Task
from support.builtin_sessions import get_table_values, open_agent, step_agent

task = Task(spaces.Discrete(3), spaces.Discrete(1))
agent = open_agent("sarsa", task, alpha=0.5, epsilon=0, traces="accumulating")
for state, reward in enumerate([-10, 0.5, 10]):
    step_agent(agent, FIRST, 0, state)
    step_agent(agent, TERMINATED, reward, state)
print(get_table_values(agent)[:, 0].tolist())
"""


@pytest.mark.parametrize("disable_jit", ["1", pytest.param("0", marks=pytest.mark.slow)])
def test_documented_change_to_one_file_clips_td_error(tmp_path, disable_jit):
    page = (ROOT / "docs/how-to/change-a-learner.md").read_text(encoding="utf-8")
    diff_lines = page.split("```diff\n")[1].split("```")[0].splitlines(keepends=True)
    old_text = "".join(line[1:] for line in diff_lines if not line.startswith("+"))
    new_text = "".join(line[1:] for line in diff_lines if not line.startswith("-"))
    package = shutil.copytree(ROOT / "agent_server", tmp_path / "agent_server")
    path = package / "rlwire/agents/sarsa/update.py"
    source = path.read_text(encoding="utf-8")
    assert source.count(old_text) == 1
    path.write_text(source.replace(old_text, new_text), encoding="utf-8")

    search_path = os.pathsep.join([str(package), str(ROOT / "tests")])
    variables = os.environ | {"NUMBA_DISABLE_JIT": disable_jit, "PYTHONPATH": search_path}
    command = [sys.executable, "-c", DOCUMENTED_CHANGE_PROGRAM]
    assert json.loads(subprocess.check_output(command, env=variables)) == [-0.5, 0.25, 0.5]
