"""`ibp-v` and `td` in complete experiments."""

import numpy as np
import pytest

from rlwire.papers import ibp_runs
from support import assert_same_rows
from support.builtin_sessions import get_metric_values

ENVIRONMENTS = ["acrobot", "mountain-car", "room", "random-chain"]
SMALL_CHAIN = {"states": 30, "features": 20, "discount": 0.9}
PREDICTORS = [
    *[("td", {"learner": rule}) for rule in ("td", "tdc", "lstd", "ilstd")],
    *[("ibp-v", {"learner": rule}) for rule in ("td", "tdc", "ilstd")],
    ("ibp-v", {"variant": "paper", "period": 1000, "subset": 10}),
    ("ibp-v", {"mode": "batch"}),
]


def get_etas(results, step):
    return get_metric_values(results, "eta", step)


@pytest.mark.slow
@pytest.mark.parametrize("env", ENVIRONMENTS)
@pytest.mark.parametrize(
    ("agent", "options"),
    [("ibp-v", {}), *[("sarsa", {"basis": basis}) for basis in ("fourier", "rbf", "pvf")]],
)
def test_agent_server_works_with_environment_server(run, shared, agent, options, env):
    flags = {"agent_options": options, "runs": 1, "steps": 600, "checkpoints": 2}
    results = run(shared("agent", agent), shared("env", env), **flags)
    assert results.episodes["steps"].sum() == 600
    assert "diverged" not in results.episodes["outcome"]
    if env == "random-chain":
        assert get_etas(results, 0) == 1 != get_etas(results, 600)
    if agent == "ibp-v":
        assert_same_rows(results, run(agent, env, **flags))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "max_mean_steps"), [("mountain-car", 170), ("acrobot", 130), ("room", 200)]
)
def test_ibp_v_learns_control_with_defaults(run, env, max_mean_steps):
    episodes = run("ibp-v", env, runs=20, episodes=20).episodes
    assert len(episodes) == 400
    assert episodes["steps"][episodes["episode"] >= 15].mean() <= max_mean_steps


@pytest.mark.parametrize(("agent", "should_learn"), [("ibp-v", True), ("random", False)])
def test_only_learner_earns_high_reward_in_random_mdp(run, agent, should_learn):
    env_options = {"states": 20, "actions": 4}
    flags = {"env_options": env_options, "runs": 10, "episodes": 10, "max_steps": 1_000}
    episodes = run(agent, "random-chain", **flags).episodes
    final_episodes = episodes[episodes["episode"] >= 8]
    reward_per_step = final_episodes["return"].sum() / final_episodes["steps"].sum()
    assert (reward_per_step > 0.5) == should_learn


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "options"), PREDICTORS)
def test_predictions_improve_reproducibly_and_survive_saving(run, agent, options):
    flags = {"agent_options": options, "env_options": SMALL_CHAIN, "runs": 3, "checkpoints": 2}
    results = run(agent, "random-chain", steps=6_000, save_agents=True, **flags)
    final_etas = get_etas(results, 6_000)
    assert np.median(final_etas) < 0.4
    # Neither the other lanes nor requests for values may affect a run.
    serial_flags = flags | {"lanes": 1, "checkpoints": 1, "runs": 2}
    serial = run(agent, "random-chain", steps=6_000, **serial_flags)
    assert get_etas(serial, 6_000).tolist() == final_etas[:2].tolist()
    loaded = run(agent, "random-chain", steps=1, load=results.folder, **flags)
    np.testing.assert_allclose(get_etas(loaded, 0), final_etas, rtol=1e-6)


@pytest.mark.parametrize("agent", ["ibp-v", "td"])
def test_evaluation_does_not_change_saved_state(run, agent):
    flags = {"runs": 2, "episodes": 4, "max_steps": 300, "save_agents": True}
    evaluated = run(agent, "mountain-car", evaluate=1, evaluate_every=1, **flags)
    assert len(evaluated.evaluation) == 8
    assert evaluated.state(1) == run(agent, "mountain-car", **flags).state(1)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"variant": "paper"}, {"primary_alpha": 1e6, "alpha": 1e-3}])
def test_diverged_run_is_recorded(run, options):
    flags = {"agent_options": {"alpha": 0.05} | options, "env_options": {"features": 500}}
    results = run("ibp-v", "random-chain", runs=2, checkpoints=5, **flags)
    assert results.episodes["outcome"].tolist() == ["diverged"] * 2


@pytest.mark.slow
def test_batch_ibp_v_beats_ibp_b_at_high_discount(monkeypatch):
    monkeypatch.setattr(ibp_runs, "FEATURE_COUNTS", (200,))
    monkeypatch.setattr(ibp_runs, "DISCOUNTS", (0.999,))
    curves = ibp_runs.run_batch(10)[200, 0.999]
    final_etas = {method: etas[:, -1].mean() for method, etas in curves.items()}
    assert 4 * final_etas["IBP-V"] < final_etas["IBP-B"] < final_etas["RFP"]
