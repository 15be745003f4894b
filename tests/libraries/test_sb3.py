"""`sb3:` agents: training, saved agents and snapshots."""

import copy
import io
import signal

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces

from rlwire.agents.user_code.factory import PythonAgentFactory
from rlwire.experiment import load
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import RunInfo, Timestep
from rlwire.glue.loop.events import SavedState, Snapshot
from rlwire.glue.loop.plan import PlannedRun
from rlwire.glue.options import format_options
from rlwire.glue.task import FIRST, MID, TERMINATED, Task
from support import assert_same_rows, run_cli, start_cli, wait_for_exit, wait_until
from support.plans import execute_run, get_column, get_metric

SMALL_NETWORK = {"policy_kwargs": {"net_arch": [8]}}
OFF_POLICY = SMALL_NETWORK | {"learning_starts": 10, "buffer_size": 1_000, "batch_size": 8}
ON_POLICY = SMALL_NETWORK | {"n_steps": 16, "batch_size": 16, "n_epochs": 2}
UNIT_BOX = spaces.Box(-1, 1, (1,))
LANES = np.zeros(1, np.int32)


def define_env(action_space, observation_space=UNIT_BOX):
    """Return a class with random observations, and with episodes of seven steps."""

    class RandomObservationEnv(gymnasium.Env):
        def __init__(self):
            self.observation_space = copy.deepcopy(observation_space)
            self.action_space = action_space

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.step_count = 0
            return self.observation_space.sample(), {}

        def step(self, action):
            assert action in self.action_space
            self.step_count += 1
            is_last = self.step_count == 7
            terminated = is_last and self.np_random.random() < 0.5
            reward = float(np.sum(action))
            return self.observation_space.sample(), reward, terminated, is_last, {}

    return RandomObservationEnv


def train(name, env, options, **plan):
    return execute_run(
        f"sb3:{name}", env, agent_options=format_options(options), save_agents=True, **plan
    )


def get_saved_state(events):
    (state,) = [event.state for event in events if isinstance(event, SavedState)]
    return state


def load_policy_weights(state):
    return torch.load(io.BytesIO(state))["parameters"]["policy"]


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def convert_to_release_0_2_state(state):
    saved = torch.load(io.BytesIO(state))
    file = io.BytesIO()
    torch.save({"parameters": saved["parameters"], "entropy": saved["entropy"]}, file)
    return file.getvalue()


def open_agent(name, options, action_space, step_budget=1_000):
    factory = PythonAgentFactory(f"sb3:{name}")
    task = Task(UNIT_BOX, action_space)
    return factory.open(format_options(options), [0], task, [RunInfo(0, "", step_budget)])


def step_agent(agent, step_indices):
    """Feed `agent` episodes of seven steps, and return its actions."""
    actions = []
    for index in step_indices:
        step_type = {0: FIRST, 7: TERMINATED}.get(index % 8, MID)
        observations = (np.float32([[np.sin(index)]]),)
        timestep = Timestep(np.uint8([step_type]), np.cos([index]), observations)
        decision = agent.step(LANES, timestep)
        if step_type != TERMINATED:
            actions.append(decision.actions[0].item())
    return actions


@pytest.mark.parametrize(
    ("name", "env_id", "options"),
    [
        ("PPO", "CartPole-v1", ON_POLICY | {"n_steps": 64}),
        ("PPO", "Pendulum-v1", ON_POLICY | {"n_steps": 64}),
        ("A2C", "FrozenLake-v1", {"n_steps": 8}),
        ("DQN", "CartPole-v1", OFF_POLICY),
        ("SAC", "Pendulum-v1", OFF_POLICY | {"train_freq": 8}),
        ("TD3", "Pendulum-v1", OFF_POLICY | {"train_freq": 8}),
    ],
)
def test_final_weights_match_standalone_training(name, env_id, options):
    events = train(
        name, f"gym:{env_id}", options, steps=256, evaluation_episodes=1, evaluate_steps=100
    )

    run = PlannedRun.from_seed(0, 0)
    algorithm = getattr(stable_baselines3, name)
    arguments = copy.deepcopy(options)  # The library mutates policy_kwargs.
    model = algorithm("MlpPolicy", gymnasium.make(env_id), seed=run.agent_seed % 2**32, **arguments)
    model.env.seed(run.environment_seed)
    model.set_logger(stable_baselines3.common.logger.Logger(None, []))
    expected = model.learn(256).policy.state_dict()

    assert_same_weights(load_policy_weights(get_saved_state(events)), expected)
    assert len(get_column(events, evaluation=True)) == 3
    assert get_metric(events, "train/n_updates")


@pytest.mark.parametrize(
    ("spec", "options", "budget", "message"),
    [
        ("ppo", {}, {"episodes": 1}, r"Did you mean sb3:PPO\?"),
        ("PPO", {"nsteps": 3}, {"episodes": 1}, r"Did you mean n_steps\?"),
        ("SAC", {}, {"episodes": 1}, "rejects this task or its options: .*only supports"),
        ("DQN", {}, {"episodes": 1}, "needs --steps"),
        ("PPO", {}, {"steps": 2_000}, "does not train in a run of 2,000 steps: with n_steps=2048"),
        ("DQN", {}, {"steps": 103}, "learning_starts=100 .* at least 104"),
    ],
)
def test_invalid_configuration_is_rejected(spec, options, budget, message):
    with pytest.raises(OptionError, match=message):
        train(spec, "gym:CartPole-v1", options, **budget)


def test_episode_budget_with_no_update_warns():
    with pytest.warns(UserWarning, match="does not train in a run of 14 steps: with n_steps=2048"):
        train("PPO", define_env(spaces.Discrete(2)), {}, episodes=2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_saturated_action_stays_within_bounds(dtype):
    space = spaces.Box(-1, 0.1, (1,), dtype)
    options = OFF_POLICY | {"learning_rate": 1.0}
    events = train("TD3", define_env(space), options, steps=70, evaluation_episodes=1)
    assert get_column(events, evaluation=True) == [pytest.approx(0.7)]


@pytest.mark.parametrize(
    ("name", "options", "action_space", "observation_space"),
    [
        ("PPO", ON_POLICY, spaces.Discrete(3, start=-1), spaces.Discrete(4, start=-2)),
        (
            "DQN",
            OFF_POLICY,
            spaces.Discrete(3, start=-1),
            spaces.Dict(a=spaces.Discrete(2, start=5)),
        ),
        ("PPO", ON_POLICY, spaces.MultiDiscrete([2, 3], start=[-7, 4]), UNIT_BOX),
    ],
)
def test_discrete_spaces_may_have_nonzero_start(name, options, action_space, observation_space):
    env = define_env(action_space, observation_space)
    events = train(name, env, options, steps=35, evaluation_episodes=1)
    assert get_column(events, "steps") == [7] * 5
    assert get_column(events, "steps", evaluation=True) == [7]


# Saved agents


@pytest.mark.slow
def test_loaded_agent_reproduces_evaluation_without_options(run):
    options = {"n_steps": 128, "policy_kwargs": {"activation_fn": "ReLU"}}
    flags = {"runs": 1, "evaluate": 3}
    trained = run(
        "sb3:PPO", "gym:CartPole-v1", steps=256, save_agents=True, agent_options=options, **flags
    )
    loaded = run("sb3:PPO", "gym:CartPole-v1", load=trained.folder, evaluate_only=True, **flags)
    assert loaded.evaluation["return"].tolist() == trained.evaluation["return"].tolist()
    assert loaded.configs[0].agent.options["policy_kwargs"] == options["policy_kwargs"]
    assert "train/value_loss" in trained.metrics["name"]


def test_saved_options_apply_when_state_is_loaded():
    options = {"policy_kwargs": {"activation_fn": "ReLU", "net_arch": [8]}}
    with open_agent("PPO", options, UNIT_BOX) as saved, open_agent("PPO", {}, UNIT_BOX) as loaded:
        loaded.set_state(0, saved.get_state(0))
        saved.set_learning(False)
        loaded.set_learning(False)
        assert step_agent(loaded, range(7)) == step_agent(saved, range(7))


@pytest.mark.parametrize(
    ("name", "options", "action_space", "message"),
    [
        ("SAC", {}, spaces.Box(-2, 1, (1,)), r"action_space Box\(low=\[-1.0\].*low=\[-2.0\]"),
        ("SAC", {"policy_kwargs": {"net_arch": [8], "activation_fn": "Tanh"}}, UNIT_BOX, "Omit"),
        ("TD3", {}, UNIT_BOX, "has algorithm sb3:SAC, expected sb3:TD3"),
    ],
)
def test_incompatible_saved_agent_is_rejected(name, options, action_space, message):
    with open_agent("SAC", OFF_POLICY, UNIT_BOX) as agent:
        state = agent.get_state(0)
    with (
        open_agent(name, options, action_space) as agent,
        pytest.raises(OptionError, match=message),
    ):
        agent.set_state(0, state)


def test_corrupt_state_is_rejected():
    with open_agent("PPO", {}, UNIT_BOX) as agent, pytest.raises(OptionError, match="not an sb3"):
        agent.set_state(0, b"not a state")


def test_state_of_release_0_2_loads():
    state = get_saved_state(train("SAC", define_env(UNIT_BOX), OFF_POLICY, steps=14))
    with open_agent("SAC", OFF_POLICY, UNIT_BOX) as agent:
        agent.set_state(0, convert_to_release_0_2_state(state))
        assert_same_weights(load_policy_weights(agent.get_state(0)), load_policy_weights(state))


@pytest.mark.parametrize("convert_state", [bytes, convert_to_release_0_2_state])
def test_loaded_dqn_continues_exploration_schedule(convert_state):
    options = OFF_POLICY | {"exploration_final_eps": 0.0}
    action_space = spaces.Discrete(50)
    state = get_saved_state(train("DQN", define_env(action_space), options, steps=28))
    with open_agent("DQN", options, action_space) as agent:
        agent.set_state(0, convert_state(state))
        agent.set_learning(False)
        greedy_actions = step_agent(agent, range(8))
        agent.set_learning(True)
        assert step_agent(agent, range(8)) == greedy_actions
        assert agent.take_metrics(LANES)["rollout/exploration_rate"].tolist() == [0]


# Snapshots

MEMORY_OPTIMIZED = {
    "buffer_size": 16,
    "optimize_memory_usage": True,
    "replay_buffer_kwargs": {"handle_timeout_termination": False},
}
SOFT_TARGET = {"target_update_interval": 3, "tau": 0.5, "exploration_fraction": 0.9}


@pytest.mark.parametrize(
    ("name", "options", "action_space"),
    [
        ("SAC", OFF_POLICY, UNIT_BOX),
        ("SAC", OFF_POLICY | {"use_sde": True, "train_freq": [1, "episode"]}, UNIT_BOX),
        ("TD3", OFF_POLICY | {"train_freq": 3, "buffer_size": 16, "n_steps": 2}, UNIT_BOX),
        ("DDPG", OFF_POLICY | MEMORY_OPTIMIZED, UNIT_BOX),
        ("DQN", OFF_POLICY | SOFT_TARGET, spaces.Discrete(3, start=1)),
        ("PPO", ON_POLICY | {"use_sde": True, "sde_sample_freq": 3}, UNIT_BOX),
        ("A2C", SMALL_NETWORK, spaces.Discrete(3)),
    ],
)
def test_restored_agent_matches_uninterrupted_agent(name, options, action_space):
    # Before any step, in warm-up, between episodes, and in mid-rollout with a wrapped buffer.
    snapshot_indices = [0, 5, 24, 30]
    snapshots = {}
    actions = {}
    with open_agent(name, options, action_space, step_budget=50) as agent:
        for index in range(44):
            if index in snapshot_indices:
                snapshots[index] = agent.snapshot(0)
            actions[index] = step_agent(agent, [index])
        expected_weights = load_policy_weights(agent.get_state(0))
        expected_metrics = agent.take_metrics(LANES)

    for start, snapshot in snapshots.items():
        with open_agent(name, options, action_space, step_budget=50) as agent:
            agent.restore(0, snapshot)
            for index in range(start, 44):
                assert step_agent(agent, [index]) == actions[index]
            assert_same_weights(load_policy_weights(agent.get_state(0)), expected_weights)
            np.testing.assert_equal(agent.take_metrics(LANES), expected_metrics)


@pytest.mark.parametrize(
    ("name", "options", "observation_space"),
    [
        ("DQN", OFF_POLICY, spaces.Dict(cell=spaces.Discrete(3), position=UNIT_BOX)),
        ("PPO", ON_POLICY, spaces.Box(0, 255, (36, 36, 3), np.uint8)),
    ],
)
def test_resumed_run_matches_uninterrupted_run(
    name, options, observation_space, snapshot_every_step
):
    env = define_env(spaces.Discrete(2), observation_space)
    events = train(name, env, options, steps=48, snapshot_seconds=1e-9)
    snapshot = [event for event in events if isinstance(event, Snapshot)][2]
    resumed = train(name, env, options, steps=48, snapshot=snapshot.data)

    assert get_column(events[: events.index(snapshot)] + resumed) == get_column(events)
    assert_same_weights(*(load_policy_weights(get_saved_state(run)) for run in (resumed, events)))


def test_snapshot_holds_only_filled_part_of_replay_buffer():
    with open_agent("SAC", OFF_POLICY | {"buffer_size": 10**7}, UNIT_BOX) as agent:
        step_agent(agent, range(16))
        assert len(agent.snapshot(0)) < 200_000


def test_dqn_snapshot_is_rejected_with_another_budget():
    with open_agent("DQN", OFF_POLICY, spaces.Discrete(2), step_budget=100) as agent:
        step_agent(agent, range(16))
        snapshot = agent.snapshot(0)
    with (
        open_agent("DQN", OFF_POLICY, spaces.Discrete(2), step_budget=200) as agent,
        pytest.raises(OptionError, match="was 100 and is 200"),
    ):
        agent.restore(0, snapshot)


@pytest.mark.slow
def test_interrupted_sac_experiment_ends_with_uninterrupted_weights(run, tmp_path):
    options = OFF_POLICY | {"train_freq": 2}
    process = start_cli(
        *["run", "--agent=sb3:SAC", "--env=gym:Pendulum-v1", "--out=interrupted"],
        *["--runs=1", "--steps=1000", "--max-steps=20", "--save-agents", "--snapshot-seconds=0.2"],
        *(f"-A{name}={text}" for name, text in format_options(options).items()),
    )
    wait_until(lambda: list(tmp_path.glob("interrupted/**/*.snapshot")), timeout=180)
    process.send_signal(signal.SIGINT)
    assert wait_for_exit(process).returncode != 0
    (snapshot_path,) = tmp_path.glob("interrupted/**/*.snapshot")
    assert snapshot_path.stat().st_size > 10_000

    result = run_cli("resume", "interrupted")
    assert result.returncode == 0, result.stderr
    assert "cannot resume" not in result.stderr + result.stdout
    resumed = load("interrupted")
    flags = {"runs": 1, "steps": 1_000, "max_steps": 20, "save_agents": True}
    uninterrupted = run("sb3:SAC", "gym:Pendulum-v1", agent_options=options, **flags)
    assert_same_rows(resumed, uninterrupted)
    assert_same_weights(
        load_policy_weights(resumed.state(0)), load_policy_weights(uninterrupted.state(0))
    )
