import pytest

from rlwire.experiment import run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Three Sarsa runs on mountain-car. No test may change the directory."""
    return run(
        "sarsa",
        "mountain-car",
        agent_options={"order": 3},
        runs=3,
        episodes=15,
        save_agents=True,
        out=tmp_path_factory.mktemp("trained"),
        workers=1,
        picture=False,
    )


@pytest.fixture
def train(run):
    """Train briefly in this process, and save the agents."""

    def train_agents(agent, env, **flags):
        defaults = {"runs": 1, "steps": 200, "save_agents": True, "in_process": True}
        return run(agent, env, **defaults | flags)

    return train_agents


@pytest.fixture
def forbid_environments(monkeypatch):
    """Return a function after which a saved agent fails if it opens an environment."""
    target = "rlwire.experiment.storage.saved_agents.Endpoint"
    return lambda: monkeypatch.setattr(target, lambda *_: pytest.fail("it opened the environment"))
