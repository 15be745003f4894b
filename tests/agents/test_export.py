"""An exported policy, run by ONNX Runtime, against the agent that it was exported from."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rlwire.agents.export.policy import build_policy_model
from rlwire.glue.errors import OptionError
from rlwire.glue.task import FIRST, MID, TERMINATED, Task, Transitions
from support import get_error_line, run_cli
from support.builtin_sessions import FIRST_LANE, open_agent, send_timestep

onnxruntime = pytest.importorskip("onnxruntime")

BOX_2D = spaces.Box(np.array([-1.0, 0]), np.array([2.0, 5]), dtype=np.float64)
BOX_3D = spaces.Box(np.float32([-1, -np.inf, 0]), np.float32([1, np.inf, 4]))
DICT_SPACE = spaces.Dict(z=spaces.Discrete(4, start=-1), arm=spaces.Box(0, 1, (1, 2)))
ACTIONS = spaces.Discrete(3, start=5)


def sample_space(space, count):
    space.seed(count)
    return [space.sample() for _ in range(count)]


def train_agent(name, observation_space, action_space, options):
    task = Task(observation_space, action_space, discount=0.9)
    agent = open_agent(name, task, **options)
    step_count = 1_100 if name == "fitted-q" else 300  # Its first fit is at step 600 or later.
    observations = sample_space(observation_space, step_count)
    if agent.wants_walks:
        sources = task.observations.stack(observations[:-1], "observation")
        targets = task.observations.stack(observations[1:], "observation")
        zeros = np.zeros(step_count - 1, np.int32)
        walks = Transitions(zeros, sources, (zeros,), zeros, targets, zeros + MID)
        agent.prepare(FIRST_LANE, None, walks)
    rng = np.random.default_rng(0)
    step_types = [FIRST, *[MID] * (step_count - 2), TERMINATED]
    for step_type, observation in zip(step_types, observations, strict=True):
        send_timestep(agent, step_type, rng.normal(), observation)
    agent.set_learning(False)
    return agent


@pytest.mark.parametrize(
    ("name", "observation_space", "action_space", "options"),
    [
        ("sarsa", BOX_2D, ACTIONS, {}),
        ("sarsa", BOX_2D, ACTIONS, {"coefficients": [[2, -1], [0, 0], [-3, 0]]}),
        ("sarsa", BOX_3D, ACTIONS, {"coefficients": [[0, -1, -2], [0, 0, 0], [1, 0, 1]]}),
        ("sarsa", BOX_3D, spaces.Box(-2, 2, (2,)), {}),
        ("q-learning", DICT_SPACE, spaces.MultiDiscrete([2, 3]), {"order": 2}),
        ("fitted-q", BOX_3D, ACTIONS, {}),
        ("fitted-q", spaces.Box(0, 2, (4,), int), ACTIONS, {"basis": "observed"}),
        ("sarsa", spaces.MultiBinary(40), ACTIONS, {}),
        ("ibp-v", BOX_2D, ACTIONS, {"period": 50}),
        ("sarsa", BOX_3D, ACTIONS, {"basis": "polynomial"}),
        ("sarsa", BOX_2D, ACTIONS, {"basis": "polynomial", "order": [3, 0]}),
        ("sarsa", BOX_2D, ACTIONS, {"basis": "rbf", "width": "paper"}),
        ("sarsa", BOX_3D, ACTIONS, {"basis": "rbf", "order": 3, "coupling": 2}),
        ("sarsa", BOX_3D, ACTIONS, {"basis": "tiles", "order": 3, "coupling": [[0, 2]]}),
        ("sarsa", DICT_SPACE, ACTIONS, {"basis": "tabular", "bins": [2, 2, 4], "epsilon": 1}),
        ("sarsa", spaces.MultiBinary(20), ACTIONS, {}),
        ("sarsa", spaces.Discrete(1), ACTIONS, {}),  # A constant axis has zero deviation.
        ("sarsa", BOX_2D, ACTIONS, {"basis": "pvf", "features": 9, "nodes": 60}),
        ("sarsa", spaces.Discrete(200), ACTIONS, {"basis": "pvf", "features": 9}),
    ],
)
def test_model_matches_agent_values_and_actions(name, observation_space, action_space, options):
    agent = train_agent(name, observation_space, action_space, options)
    model = onnxruntime.InferenceSession(build_policy_model(agent))
    layout = agent.task.observations
    observations = sample_space(observation_space, 100)
    batch = layout.stack(observations, "observation")
    inputs = {
        model_input.name: leaf.values(array)
        for model_input, leaf, array in zip(model.get_inputs(), layout.leaves, batch, strict=True)
    }
    actions, values = model.run(None, inputs)
    expected_values = agent.values(0, batch)
    np.testing.assert_allclose(values, expected_values, atol=1e-4)
    untied_rows = np.flatnonzero(np.diff(np.sort(expected_values))[:, -1] > 1e-4)
    assert len(untied_rows) > 80
    for row in untied_rows:
        decision = send_timestep(agent, MID, 0, observations[row])
        (expected_action,) = agent.task.actions.unstack(decision.actions)
        np.testing.assert_array_equal(actions[row], expected_action)


def test_model_applies_action_mask():
    model = build_policy_model(train_agent("sarsa", BOX_2D, ACTIONS, {}), masked=True)
    inputs = {"observation": np.zeros((3, 2)), "action_mask": np.eye(3, dtype=np.int8)}
    (actions,) = onnxruntime.InferenceSession(model).run(["action"], inputs)
    assert actions.tolist() == [5, 6, 7]


def test_export_rejects_prediction_agent():
    with pytest.raises(OptionError, match="no policy"):
        build_policy_model(train_agent("td", BOX_2D, ACTIONS, {}))


def test_export_rejects_subclass_of_builtin_basis(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("from rlwire.agents.bases.fourier import Fourier\nclass Mine(Fourier): pass")
    with pytest.raises(OptionError, match="built-in basis"):
        build_policy_model(train_agent("sarsa", BOX_2D, ACTIONS, {"basis": f"{path}:Mine"}))


@pytest.mark.slow
def test_exported_policy_solves_gymnasium_mountain_car(run):
    directory = run("sarsa", "mountain-car", runs=2, episodes=60, save_agents=True).folder
    assert run_cli("export", directory, "--run", 1, "--out", "car.onnx").returncode == 0
    model = onnxruntime.InferenceSession("car.onnx")
    env = gymnasium.make("MountainCar-v0")
    observation, _ = env.reset(seed=0)
    terminated = truncated = False
    while not (terminated or truncated):
        ((action,),) = model.run(["action"], {"observation": observation[None].astype(float)})
        observation, _, terminated, truncated, _ = env.step(action)
    assert terminated


@pytest.mark.slow
def test_export_command_rejects_missing_run(run):
    directory = run("sarsa", "mountain-car", runs=2, steps=10, save_agents=True).folder
    assert "no saved agent for run 2" in get_error_line(run_cli("export", directory, "--run", 2))
