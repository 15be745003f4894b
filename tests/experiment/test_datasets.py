"""`--dataset`: what an agent receives on each link, and the datasets that are refused."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rlwire.experiment
from rlwire.analysis.summary import format_summary
from rlwire.experiment import load, resume
from rlwire.experiment.config.validation import validate_settings
from rlwire.glue.errors import OptionError
from support import assert_same_rows, run_cli
from support.builtin_sessions import get_metric_values
from support.offline_components import compute_checksum, get_spec

LOGGER = get_spec("DatasetLogger")
CHAIN = {"states": 6, "actions": 2, "discount": 0.8, "chain_seed": 1}
FITTED = {"env_options": CHAIN, "agent_options": {"gamma": 0.8}, "runs": 2, "max_steps": 30}


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    def record_random_agent(env, **settings):
        out = tmp_path_factory.mktemp("recorded")
        defaults = {"runs": 2, "record": True, "picture": False, "in_process": True, "out": out}
        return rlwire.experiment.run("random", env, **defaults | settings)

    return record_random_agent


@pytest.fixture(scope="module")
def chain(record):
    return record("random-chain", env_options=CHAIN, steps=300, max_steps=40)


@pytest.fixture(scope="module")
def mountain_car(record):
    """It is larger than one of the chunks in which a remote agent receives it."""
    return record("mountain-car", steps=30_000, max_steps=7_000)


def assert_each_run_received(results, recorded):
    records = np.concatenate([recorded.transitions(run) for run in range(2)])
    run_count = results.manifest.settings.runs
    for name in records.dtype.names:
        checksums = get_metric_values(results, f"crc/{name}", step=0).tolist()
        assert checksums == [compute_checksum(records[name])] * run_count, name
    assert get_metric_values(results, "calls").tolist() == [1] * run_count


@pytest.mark.slow
def test_each_run_of_a_users_agent_receives_the_whole_dataset(run, mountain_car):
    results = run(LOGGER, "mountain-car", dataset=mountain_car.folder, steps=5, runs=2, lanes=2)
    assert_each_run_received(results, mountain_car)


def test_composite_spaces_arrive_as_gymnasium_values(run, record):
    env = get_spec("CompositeEnv")
    recorded = record(env, episodes=2)
    results = run(LOGGER, env, dataset=recorded.folder, episodes=1, runs=1, in_process=True)
    assert_each_run_received(results, recorded)


@pytest.mark.slow
def test_served_users_agent_receives_the_whole_dataset(run, serve, mountain_car):
    address = serve("agent", LOGGER).address
    settings = {"steps": 5, "runs": 2, "lanes": 2, "transport": "grpc"}
    results = run(address, "mountain-car", dataset=mountain_car.folder, **settings)
    assert_each_run_received(results, mountain_car)


@pytest.mark.slow
@pytest.mark.parametrize("link", ["direct", "relay", "hosted"])
def test_rows_do_not_depend_on_the_link(run, shared, chain, link):
    settings = FITTED | {"dataset": chain.folder, "steps": 120, "evaluate": 2}
    agent = "fitted-q" if link == "hosted" else shared("agent", "fitted-q")
    served = run(agent, shared("env", "random-chain"), link=link, **settings)
    assert served.configs[0].link == link
    assert_same_rows(served, run("fitted-q", "random-chain", **settings))


def test_zero_steps_evaluates_and_saves_what_was_learned(chain):
    options = [text for item in CHAIN.items() for text in ("-E", "{}={}".format(*item))]
    flags = "--steps 0 --runs 1 --max-steps 9 --save-agents --no-picture --out offline"
    components = ["--agent", "fitted-q", "-A", "gamma=0.8", "--env", "random-chain", *options]
    output = run_cli("run", *components, "--dataset", chain.folder, *flags.split()).stdout
    assert f"fitted-q learned from the dataset {chain.folder}" in output
    results = load("offline")
    assert (len(results.episodes), len(results.evaluation)) == (0, 10)

    records = np.concatenate([chain.transitions(run) for run in range(2)])
    expected = np.zeros((6, 2))
    for _ in range(100):  # Value iteration on the dataset's empirical model.
        targets = records["reward"] + 0.8 * expected.max(axis=1)[records["next_observation"]]
        for state, action in np.ndindex(expected.shape):
            is_pair = (records["observation"] == state) & (records["action"] == action)
            expected[state, action] = targets[is_pair].mean()
    agent = results.load_agent()
    np.testing.assert_allclose([agent.get_values(state) for state in range(6)], expected, atol=0.01)


@pytest.mark.parametrize(
    ("study", "flags", "expected"),
    [
        ({"steps": 0}, {"steps": 50}, (50, False)),
        ({"evaluate_steps": 5}, {"steps": 0}, (None, True)),
    ],
)
def test_steps_flag_decides_whether_a_study_trains(study, flags, expected):
    settings, _ = validate_settings(study, flags)
    assert (settings.steps, settings.evaluate_only) == expected


def test_prediction_with_zero_steps_reports_its_value_error(run, record):
    options = CHAIN | {"actions": 1}
    recorded = record("random-chain", env_options=options, steps=2_000)
    settings = {"env_options": options, "agent_options": {"mode": "batch"}, "runs": 1}
    offline = run("ibp-v", "random-chain", dataset=recorded.folder, steps=0, **settings)
    untrained = run("ibp-v", "random-chain", steps=1, **settings)
    (error,) = get_metric_values(offline, "value_error")
    assert error < get_metric_values(untrained, "value_error", step=0)[0] / 10
    assert "value error" in format_summary(offline)


def test_run_that_diverges_offline_ends_alone(run, chain):
    settings = FITTED | {"agent_options": {"diverging_run": 0}, "lanes": 2, "in_process": True}
    results = run(LOGGER, "random-chain", dataset=chain.folder, steps=5, **settings)
    assert results.runs[["outcome", "episodes"]].tolist() == [("diverged", 0), ("finished", 1)]


@pytest.mark.usefixtures("snapshot_every_step")
def test_extended_run_equals_an_unbroken_one(run, chain):
    settings = FITTED | {"dataset": chain.folder, "runs": 1, "in_process": True, "checkpoints": 0}
    first = run("fitted-q", "random-chain", steps=90, snapshot_seconds=1e-6, **settings)
    extended = resume(first.folder, steps=200, picture=False)
    assert_same_rows(extended, run("fitted-q", "random-chain", steps=200, **settings))


def test_evaluation_does_not_repeat_a_recorded_evaluation(run, record):
    recorded = record("mountain-car", evaluate_only=True, max_steps=3)
    settings = {"steps": 0, "max_steps": 3, "runs": 2, "record": True, "in_process": True}
    results = run(LOGGER, "mountain-car", dataset=recorded.folder, **settings)
    starts = [each.transitions(0)["observation"][::3, 0] for each in (recorded, results)]
    assert not set(starts[0]) & set(starts[1])


def test_float64_dataset_fits_the_float32_task(run, mountain_car):
    settings = {"steps": 1, "runs": 1, "in_process": True}
    results = run(LOGGER, "gym:MountainCar-v0", dataset=mountain_car.folder, **settings)
    observations = np.concatenate([mountain_car.transitions(run)["observation"] for run in (0, 1)])
    expected = compute_checksum(observations.astype(np.float32))
    assert get_metric_values(results, "crc/observation").tolist() == [expected]


def test_recording_without_stored_spaces_is_read(run, chain):
    path = Path(shutil.copytree(chain.folder, "old"), "experiment.json")
    manifest = json.loads(path.read_text())
    del manifest["configs"][0]["task"]["message"]  # As in the results of 0.2.0.
    path.write_text(json.dumps(manifest))
    settings = {"env_options": CHAIN, "steps": 1, "runs": 1, "in_process": True}
    assert_each_run_received(run(LOGGER, "random-chain", dataset="old", **settings), chain)


@pytest.mark.parametrize(
    ("agent", "env", "options", "message"),
    [
        ("fitted-q", "acrobot", {}, r"observation has shape \(2,\), expected \(4,\)"),
        ("fitted-q", "gym:MountainCarContinuous-v0", {}, r"action is in Discrete\(3\), expected"),
        ("fitted-q", "random-chain", {}, r"observation is in Box.*expected Discrete\(500\)"),
        ("sarsa", "mountain-car", {}, "sarsa cannot learn from a dataset. Use fitted-q"),
        ("fitted-q", "mountain-car", {"memory": 2_000}, "the whole dataset needs at least 60012"),
    ],
)
def test_mismatch_is_named_before_anything_is_written(
    run, mountain_car, tmp_path, agent, env, options, message
):
    with pytest.raises(OptionError, match=message):
        run(agent, env, dataset=mountain_car.folder, agent_options=options, in_process=True)
    assert not list(tmp_path.iterdir())


def test_directory_without_transitions_is_refused(run, record):
    unrecorded = record("mountain-car", steps=1, record=False)
    with pytest.raises(OptionError, match=r"has no transitions\. Run it with --record"):
        run("fitted-q", "mountain-car", dataset=unrecorded.folder)


def edit_records(directory, name, value):
    path = f"{directory}/transitions/config-0/run-1.npy"
    records = np.load(path)
    records[name][2] = value
    np.save(path, records)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("action", 7, "action = 7 in transition 302"), ("reward", np.nan, "rewards must be finite")],
)
def test_invalid_value_is_refused(run, chain, name, value, message):
    edit_records(shutil.copytree(chain.folder, "edited"), name, value)
    with pytest.raises(OptionError, match=message):
        run("fitted-q", "random-chain", dataset="edited", **FITTED)


def test_resume_refuses_a_changed_dataset(run, chain):
    shutil.copytree(chain.folder, "edited")
    results = run("fitted-q", "random-chain", dataset="edited", steps=0, **FITTED)
    edit_records("edited", "reward", 0.125)
    with pytest.raises(OptionError, match="not the one that this experiment began with"):
        resume(results.folder, runs=3)


def test_recordings_of_several_environments_need_a_choice(run):
    environments = {"random-chain": {"options": CHAIN, "grid": {"branching": [2, 3]}}}
    study = {"agents": {"random": {}}, "environments": environments}
    settings = {"runs": 2, "steps": 9, "in_process": True, "picture": False}
    recorded = rlwire.experiment.run_study(study, out="study", record=True, **settings)
    with pytest.raises(OptionError, match=r"several environments.*DIR#N: 0 \(random on"):
        run(LOGGER, "random-chain", dataset="study", env_options=CHAIN, **settings)
    results = run(LOGGER, "random-chain", dataset="study#1", env_options=CHAIN, **settings)
    rewards = np.concatenate([recorded.transitions(run, config=1)["reward"] for run in (0, 1)])
    assert get_metric_values(results, "crc/reward")[0] == compute_checksum(rewards)


def make_normalized_env():
    return gymnasium.wrappers.NormalizeReward(gymnasium.make("MountainCar-v0"))


def test_normalizing_environment_gives_a_notice(run, mountain_car, caplog):
    run(LOGGER, make_normalized_env, dataset=mountain_car.folder, steps=1, runs=1, in_process=True)
    assert "normalizes by running statistics" in caplog.text


def test_pooling_runs_with_their_own_dynamics_gives_a_notice(run, record, caplog):
    recorded = record("random-chain", steps=3)
    run(LOGGER, "random-chain", dataset=recorded.folder, steps=1, runs=1, in_process=True)
    assert "has its own dynamics" in caplog.text
