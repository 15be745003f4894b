import numpy as np
import pytest

from rlwire.experiment import resume
from rlwire.glue.errors import OptionError
from support import assert_same_rows, get_fault_case_spec

PAIR = "sarsa", "mountain-car"
SHORT = {"runs": 3, "episodes": 4, "max_steps": 400, "agent_options": {"epsilon": 0.1, "order": 3}}
ALL_OUTPUTS = {"evaluate": 2, "evaluate_every": 2, "save_agents": True, "record": True}


def test_evaluation_leaves_training_unchanged(run):
    evaluated = run(*PAIR, evaluate=3, evaluate_every=3, **SHORT)
    np.testing.assert_array_equal(evaluated.episodes, run(*PAIR, **SHORT).episodes)
    expected = [(run, trained) for run in range(3) for trained in (3, 4) for _ in range(3)]
    assert evaluated.evaluation[["run", "episode"]].tolist() == expected


def test_evaluation_is_greedy(run):
    settings = {"agent_options": {"epsilon": 0.3}, "env_options": {"start": "rest"}}
    results = run(*PAIR, runs=4, episodes=15, evaluate=3, **settings)
    assert (np.ptp(results.evaluation["steps"].reshape(4, 3), axis=1) == 0).all()


@pytest.mark.parametrize("link", ["direct", "relay"])
def test_all_outputs_match_on_every_link(run, shared, link):
    local = run(*PAIR, **SHORT, **ALL_OUTPUTS)
    servers = shared("agent", "sarsa"), shared("env", "mountain-car")
    remote = run(*servers, link=link, **SHORT, **ALL_OUTPUTS)
    assert_same_rows(remote, local)
    assert remote.state(2) == local.state(2)
    np.testing.assert_array_equal(remote.transitions(2), local.transitions(2))
    later = SHORT | {"load": local.folder, "episodes": 1}
    assert_same_rows(run(*servers, link=link, **later), run(*PAIR, **later))


def test_loaded_agent_equals_saved_agent(run):
    settings = {"runs": 5, "evaluate": 2, "agent_options": {"precision": "double"}}
    trained = run(*PAIR, episodes=20, save_agents=True, **settings)
    loaded = run(*PAIR, load=trained.folder, evaluate_only=True, **settings)
    assert len(loaded.episodes) == 0
    np.testing.assert_array_equal(loaded.evaluation["steps"], trained.evaluation["steps"])
    assert np.median(loaded.evaluation["steps"]) < 250


def test_incompatible_state_is_refused(run):
    directory = run(*PAIR, save_agents=True, **SHORT).folder
    with pytest.raises(OptionError, match="order = 3, but this agent has 4"):
        run(*PAIR, load=directory, runs=3, agent_options={"order": 4})
    with pytest.raises(OptionError, match=r"observation has shape \(4,\), expected \(2,\)"):
        run("sarsa", "acrobot", load=directory, **SHORT)
    with pytest.raises(OptionError, match="saved agents for 3 runs"):
        run(*PAIR, load=directory, **SHORT | {"runs": 4})
    state = directory / "states/config-0/run-0.state"
    state.write_bytes(state.read_bytes()[:-1])
    with pytest.raises(OptionError, match=r"saved state has .* bytes, expected"):
        run(*PAIR, load=directory, **SHORT)


def test_recorded_transitions_match_episodes(run, faulty_server):
    results = run("random", faulty_server, runs=2, steps=5, record=True)
    steps = np.load(results.folder / "transitions/config-0/run-1.npy")
    assert steps["observation"].ravel().tolist() == [0, 1, 2, 0, 1]
    assert steps["next_observation"].ravel().tolist() == [1, 2, 3, 1, 2]
    assert steps["reward"].tolist() == [1] * 5
    assert steps["terminated"].tolist() == [False, False, True, False, False]
    assert steps["truncated"].tolist() == [False] * 4 + [True]


def test_long_recording_obeys_dynamics_after_resume(run):
    results = run("random", "mountain-car", runs=2, steps=20_000, record=True)
    (results.folder / "runs.csv").unlink()
    steps = resume(results.folder, picture=False).transitions(1)
    assert len(steps) == 20_000
    position, velocity = steps["observation"].T
    after = steps["next_observation"]
    expected = velocity + (steps["action"] - 1) * 0.001 - 0.0025 * np.cos(3 * position)
    is_off_wall = after[:, 0] > -1.2
    np.testing.assert_allclose(after[is_off_wall, 1], expected[is_off_wall], atol=1e-15)


@pytest.fixture
def memorizing_pair(run):
    """Return a pair that cannot generalize, and the keywords that load its trained agents."""
    pair = get_fault_case_spec("MemorizingAgent"), get_fault_case_spec("RandomLevelEnv")
    settings = {"runs": 2, "episodes": 100, "in_process": True}
    return pair, settings | {"load": run(*pair, save_agents=True, **settings).folder}


def test_evaluation_after_load_uses_unseen_seeds(run, memorizing_pair):
    pair, settings = memorizing_pair
    results = run(*pair, evaluate_only=True, evaluate=100, **settings)
    assert results.evaluation["return"].mean() == pytest.approx(0.5, abs=0.15)


def test_training_after_each_load_uses_unseen_seeds(run, memorizing_pair):
    pair, settings = memorizing_pair
    second = run(*pair, save_agents=True, **settings)
    third = run(*pair, **settings | {"load": second.folder})
    for results in (second, third):
        assert results.episodes["return"].mean() == pytest.approx(0.5, abs=0.15)
