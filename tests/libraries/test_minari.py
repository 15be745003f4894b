"""Exports that the real Minari reads, and datasets that it wrote. All of them are local."""

import json
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from rlwire.glue.errors import OptionError
from support import get_error_line, run_cli
from support.builtin_sessions import get_metric_values
from support.offline_components import compute_checksum, get_spec

pytestmark = pytest.mark.filterwarnings("ignore:.* is (set to )?None:UserWarning")


@pytest.fixture(autouse=True)
def _use_local_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def select_leaf(columns, path):
    for key in path:
        columns = columns[int(key) if key.isdigit() else key]
    return columns


def write_random_episodes(dataset_id, env_id, episode_count):
    env = gymnasium.make(env_id)
    env.action_space.seed(0)
    buffers = []
    for seed in range(episode_count):
        observations = [env.reset(seed=seed)[0]]
        steps = []
        while not (steps and any(steps[-1][2:])):
            action = env.action_space.sample()
            observation, *outcome, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *outcome))
        columns = map(list, zip(*steps, strict=True))
        names = ("actions", "rewards", "terminations", "truncations")
        buffers.append(
            EpisodeBuffer(observations=observations, **dict(zip(names, columns, strict=True)))
        )
    return minari.create_dataset_from_buffers(dataset_id, buffers, env)


@pytest.mark.parametrize("env", ["acrobot", get_spec("CompositeEnv")], ids=["box", "composite"])
def test_minari_loads_the_export_with_equal_arrays(run, env):
    recorded = run("random", env, runs=2, steps=10, max_steps=4, record=True, in_process=True)
    assert run_cli("export", recorded.folder, "--minari", "test/random-v0").returncode == 0
    dataset = minari.load_dataset("test/random-v0")
    episodes = list(dataset.iterate_episodes())
    task = recorded.configs[0].task.decode()
    assert dataset.observation_space == task.observation_space
    assert dataset.action_space == task.action_space
    assert [len(episode) for episode in episodes] == recorded.episodes["steps"].tolist()

    records = np.concatenate([recorded.transitions(run) for run in range(2)])
    sources = {
        "observation": ("observations", slice(-1)),
        "next_observation": ("observations", slice(1, None)),
        "action": ("actions", slice(None)),
        "reward": ("rewards", slice(None)),
        "terminated": ("terminations", slice(None)),
        "truncated": ("truncations", slice(None)),
    }
    for name in records.dtype.names:
        prefix, *path = name.split(".")
        attribute, rows = sources[prefix]
        parts = [select_leaf(getattr(episode, attribute), path)[rows] for episode in episodes]
        np.testing.assert_array_equal(np.concatenate(parts), records[name], name, strict=True)

    settings = {"dataset": "minari:test/random-v0", "steps": 1, "runs": 1, "in_process": True}
    results = run(get_spec("DatasetLogger"), env, **settings)
    for name in records.dtype.names:
        assert get_metric_values(results, f"crc/{name}") == [compute_checksum(records[name])]


def test_fitted_q_learns_from_a_dataset_that_minari_wrote(run):
    dataset = write_random_episodes("cartpole/random-v0", "CartPole-v1", 200)
    settings = {"dataset": "minari:cartpole/random-v0", "steps": 0, "runs": 1, "in_process": True}
    results = run("fitted-q", "gym:CartPole-v1", **settings)
    random_return = dataset.total_steps / dataset.total_episodes
    assert results.evaluation["return"].mean() > 3 * random_return


def test_dataset_of_another_task_is_refused(run):
    write_random_episodes("cartpole-v0", "CartPole-v1", 1)
    with pytest.raises(OptionError, match=r"observation\[0\] ranges from -4.8 to 4.8, expected"):
        run("fitted-q", "acrobot", dataset="minari:cartpole-v0")


def test_dataset_without_spaces_does_not_run_its_environment(run):
    write_random_episodes("cartpole-v0", "CartPole-v1", 1)
    path = Path("minari/cartpole-v0/data/metadata.json")
    metadata = json.loads(path.read_text())
    del metadata["observation_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(OptionError, match="lacks observation_space"):
        run("fitted-q", "acrobot", dataset="minari:cartpole-v0")


def test_damaged_dataset_is_refused(run):
    write_random_episodes("cartpole-v0", "CartPole-v1", 1)
    Path("minari/cartpole-v0/data/main_data.hdf5").write_bytes(b"damaged")
    with pytest.raises(OptionError, match="cannot read the dataset minari:cartpole-v0"):
        run("fitted-q", "acrobot", dataset="minari:cartpole-v0")


@pytest.mark.parametrize(
    ("dataset_id", "message"),
    [("absent-v0", "there is no dataset minari:absent-v0"), ("no-version", "expected NAME-vN")],
)
def test_unknown_id_is_refused(run, dataset_id, message):
    with pytest.raises(OptionError, match=message):
        run("fitted-q", "acrobot", dataset=f"minari:{dataset_id}")


def test_export_keeps_an_existing_dataset(run):
    expected_steps = write_random_episodes("cartpole-v0", "CartPole-v1", 1).total_steps
    recorded = run("random", "acrobot", runs=1, steps=3, record=True)
    result = run_cli("export", recorded.folder, "--minari", "cartpole-v0")
    assert "already exists" in get_error_line(result)
    assert minari.load_dataset("cartpole-v0").total_steps == expected_steps
