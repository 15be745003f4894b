"""Registered Gymnasium ids and users' `gymnasium.Env` classes."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward

from rlwire.envs.gymnasium.factory import GymEnvironmentFactory
from rlwire.experiment import resume
from rlwire.glue.errors import OptionError, ProtocolError, RlwireError
from rlwire.glue.loop.plan import PlannedRun
from rlwire.glue.task import FIRST, MID, TRUNCATED
from rlwire.gym import RemoteEnv
from support import assert_same_rows, get_fault_case_spec
from support.fault_cases.components import ConstantAgent, OneStepEnv, make_three_trials_env
from support.own_code import Corridor, get_example_spec
from support.plans import execute_run, get_column

RANDOM_MAP_OPTIONS = {"map_name": "null", "is_slippery": "false"}


@pytest.fixture
def register_env(monkeypatch):
    """Return a function that registers an id for this test only, and returns its spec."""

    def register(entry_point, **keywords):
        spec = gymnasium.envs.registration.EnvSpec("Temporary-v0", entry_point, **keywords)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return f"gym:{spec.id}"

    return register


def count_episode_steps(env, seed):
    env.reset(seed=seed)
    for step_count in range(1, 500):
        _, _, terminated, _, _ = env.step(0)
        if terminated:
            return step_count
    raise AssertionError("the episode did not terminate")


def test_episodes_match_gymnasium_with_run_seed(run):
    results = run(ConstantAgent, "gym:CartPole-v1", runs=2, episodes=5, seed=4, in_process=True)
    expected = []
    for index in range(2):
        env = gymnasium.make("CartPole-v1")
        seeds = [PlannedRun.from_seed(4, index).environment_seed, None, None, None, None]
        expected += [count_episode_steps(env, seed) for seed in seeds]
    assert results.episodes["steps"].tolist() == expected


@pytest.mark.parametrize(("options", "limit"), [({}, 200), ({"max_episode_steps": "230"}, 230)])
def test_registered_time_limit_truncates(options, limit):
    with GymEnvironmentFactory("gym:MountainCar-v0").open(options, [0], [0]) as session:
        lanes = np.zeros(1, np.int32)
        actions = session.task.actions.zeros(1)
        step_types = [
            session.step(lanes, np.uint8([index == 0]), actions).step_types[0]
            for index in range(limit + 1)
        ]
    assert session.task.step_limit == limit
    assert step_types == [FIRST, *[MID] * (limit - 1), TRUNCATED]


@pytest.mark.parametrize(
    ("env", "expected_steps"),
    [
        (get_fault_case_spec("make_three_trials_env"), 600),
        (lambda: TimeLimit(make_three_trials_env(), 450), 450),
    ],
    ids=["no_outer_limit", "outer_limit"],
)
def test_inner_time_limit_does_not_truncate_outer_episode(env, expected_steps):
    assert get_column(execute_run(ConstantAgent, env, episodes=1), "steps") == [expected_steps]


def test_max_steps_above_inner_time_limit_is_rejected(run):
    with pytest.raises(OptionError, match="truncates its episodes at 200 steps"):
        run(ConstantAgent, make_three_trials_env, runs=1, max_steps=300, in_process=True)


def test_outer_time_limit_lets_max_steps_exceed_inner_limit(run):
    def make_env():
        return TimeLimit(make_three_trials_env(), 500)

    results = run(ConstantAgent, make_env, runs=1, episodes=1, max_steps=300, in_process=True)
    assert results.episodes["steps"].tolist() == [300]


def test_lanes_that_share_buffer_return_separate_observations_and_info():
    with GymEnvironmentFactory(get_example_spec("Corridor")).open({}, [0, 1], [0, 1]) as session:
        lanes = np.int32([0, 1])
        actions = session.task.actions.zeros(2)
        session.step(lanes, np.uint8([1, 1]), actions)
        timestep = session.step(lanes, np.uint8([0, 1]), actions)
    assert timestep.observations[0].tolist() == [[1], [0]]
    assert timestep.info == [{"odd": True, "text": "not a metric"}, {"goal": 3}]


def test_options_are_passed_to_registered_constructor():
    with RemoteEnv("gym:FrozenLake-v1", desc=["SG"], is_slippery=False) as env:
        env.reset()
        assert env.step(2) == (1, 1.0, True, False, {"prob": 1.0})


def test_registered_constructor_accepts_values_that_its_annotations_exclude():
    with RemoteEnv("gym:FrozenLake-v1", desc=["SG"], reward_schedule=(0.5, 0.5, 0.5)) as env:
        env.reset()
        _, reward, *_ = env.step(2)
    assert reward == 0.5


def test_recorded_options_include_registered_defaults(run):
    options = {"desc": ["SG"], "is_slippery": False}
    results = run(
        "random", "gym:FrozenLake-v1", env_options=options, runs=1, episodes=1, in_process=True
    )
    expected = options | {"max_episode_steps": 100, "map_name": "4x4"}
    assert results.configs[0].environment.options.items() >= expected.items()


def test_null_option_is_passed_as_none():
    with GymEnvironmentFactory("gym:FrozenLake-v1").open(RANDOM_MAP_OPTIONS, [0], [0]) as session:
        assert session.task.observation_space == spaces.Discrete(64)
        assert session.options["map_name"] == "null"


class RightThenDownAgent(ConstantAgent):
    """Takes a fixed path through an 8 x 8 FrozenLake, so the episode length depends on the map."""

    def start(self, observation):
        return 2 if observation % 8 < 7 else 1

    def step(self, reward, observation):
        return self.start(observation)


def run_on_random_map(run_index):
    return execute_run(
        RightThenDownAgent,
        "gym:FrozenLake-v1",
        run=PlannedRun.from_seed(0, run_index),
        episodes=2,
        evaluation_episodes=1,
        evaluate_every=1,
        environment_options=RANDOM_MAP_OPTIONS,
    )


def test_random_map_depends_only_on_run_seed():
    expected = [get_column(run_on_random_map(index), "steps") for index in range(5)]
    assert [get_column(run_on_random_map(index), "steps") for index in range(5)] == expected
    assert len({tuple(lengths) for lengths in expected}) > 1


@pytest.mark.parametrize("run_index", range(5))
def test_evaluation_uses_random_map_of_training(run_index):
    events = run_on_random_map(run_index)
    assert get_column(events, "steps", evaluation=True) == get_column(events, "steps")


def test_random_map_is_determined_by_dynamics_seed():
    def measure_path_length(seed, dynamics_seed):
        options = {"map_name": None, "is_slippery": False, "dynamics_seed": dynamics_seed}
        with RemoteEnv("gym:FrozenLake-v1", **options) as env:
            observation, _ = env.reset(seed=seed)
            terminated = False
            step_count = 0
            while not terminated:
                observation, _, terminated, _, _ = env.step(RightThenDownAgent().start(observation))
                step_count += 1
            return step_count

    lengths = [measure_path_length(1, dynamics_seed) for dynamics_seed in range(6)]
    assert lengths == [measure_path_length(2, dynamics_seed) for dynamics_seed in range(6)]
    assert len(set(lengths)) > 1


def test_task_with_random_map_has_own_dynamics_and_is_not_stationary():
    with GymEnvironmentFactory("gym:FrozenLake-v1").open(RANDOM_MAP_OPTIONS, [0], [0]) as session:
        assert session.task.own_dynamics
        assert not session.task.stationary


class SeedRewardEnv(OneStepEnv):
    def __init__(self, seed=None):
        self.constructor_seed = seed

    def compute_reward(self, action):
        return self.constructor_seed


@pytest.mark.parametrize(
    ("registered_keywords", "options", "expected_seed"),
    [
        ({}, {}, PlannedRun.from_seed(0, 0).environment_seed % 2**32),
        ({}, {"seed": "3"}, 3),
        ({"seed": 4}, {}, 4),
    ],
)
def test_registered_constructor_receives_seed(
    register_env, registered_keywords, options, expected_seed
):
    spec = register_env(SeedRewardEnv, kwargs=registered_keywords)
    events = execute_run(ConstantAgent, spec, episodes=1, environment_options=options)
    assert get_column(events) == [expected_seed]


def test_environment_that_ignores_reset_seed_is_repeatable(run):
    class SeedIgnoringEnv(Corridor):
        def reset(self, *, seed=None, options=None):
            self.position = 0
            self.goal = self.np_random.integers(1, 9) + self.action_space.sample()
            return self.get_observation(), {}

    flags = {"runs": 3, "episodes": 5}
    expected = run("random", SeedIgnoringEnv, **flags)
    assert len(set(expected.episodes["steps"])) > 2
    assert_same_rows(expected, run("random", SeedIgnoringEnv, lanes=1, in_process=True, **flags))


def test_metadata_sets_discount(run):
    class DiscountedEnv(Corridor):
        metadata = {"discount": 0.5}

    results = run("random", DiscountedEnv, runs=1, episodes=1, in_process=True)
    assert results.episodes["discounted_return"].tolist() == [1.75]


def test_module_in_spec_is_imported_before_lookup(tmp_path):
    (tmp_path / "registration.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Custom-v0', 'support.own_code:Corridor', kwargs={'length': 1})"
    )
    with RemoteEnv("gym:registration:Custom-v0") as env:
        _, info = env.reset()
    del gymnasium.registry["Custom-v0"]
    assert info == {"goal": 1}


@pytest.fixture
def corridor_address(shared):
    return shared("env", get_example_spec("Corridor"), "--allow=fail_at", "--allow=noisy")


@pytest.mark.slow
def test_served_env_reports_exception_location_and_keeps_serving(run, corridor_address):
    with pytest.raises(RlwireError, match=r"equals fail_at \(.*own_code.py, line \d+, in step"):
        run("random", corridor_address, env_options={"fail_at": 2}, runs=1)
    results = run("random", corridor_address, runs=1, episodes=2)
    assert results.episodes["return"].tolist() == [3, 3]


def test_served_env_rejects_option_that_is_not_allowed(run, corridor_address):
    with pytest.raises(OptionError, match="--allow length"):
        run("random", corridor_address, env_options={"length": 2}, in_process=True)


def define_corridor(**members):
    return type("InvalidCorridor", (Corridor,), members)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("gym:CartPol-v1", {}, "Gymnasium has no environment .* Did you mean: `CartPole`"),
        ("gym:CartPole", {}, r"Did you mean gym:CartPole-v1\?"),
        ("gym:missing:Task-v0", {}, "there is no module missing"),
        ("gym:FrozenLake-v1", {"slippery": False}, r"Did you mean is_slippery\?"),
        ("gym:FrozenLake-v1", {"is_slippery": "no"}, r"it takes true\|false values"),
        (lambda: 3, {}, "type int, expected a gymnasium.Env"),
        (define_corridor(action_space=None), {}, "must set its action_space"),
        (
            define_corridor(action_space=spaces.Sequence(spaces.Discrete(2))),
            {},
            "does not support a Sequence",
        ),
        (
            define_corridor(reset=lambda self, seed: np.zeros(1)),
            {},
            r"must return \(observation, info\)",
        ),
        (
            define_corridor(step=lambda self, action: (0, 1, False)),
            {},
            "must return .*, truncated, info",
        ),
        (
            define_corridor(get_observation=lambda self: np.zeros(2)),
            {},
            r"its shape is \(2,\), not \(1,\)",
        ),
        (define_corridor(get_observation=lambda self: [np.nan]), {}, "must be a finite number"),
    ],
)
def test_invalid_environment_is_rejected(env, options, message):
    with (
        pytest.raises((OptionError, ProtocolError), match=message),
        RemoteEnv(env, **options) as client,
    ):
        client.reset()
        client.step(5)


def test_function_that_returns_one_instance_is_rejected():
    instance = Corridor()
    with pytest.raises(OptionError, match="must make a new environment each time"):
        GymEnvironmentFactory("test:make", lambda: instance).open({}, [0, 1], [0, 1])


@pytest.mark.slow
def test_max_steps_raises_registered_time_limit(run):
    directory = run("random", "gym:MountainCar-v0", runs=1, episodes=1, max_steps=230).folder
    results = resume(directory, runs=2, picture=False)
    assert results.episodes["steps"].tolist() == [230, 230]
    assert results.configs[0].environment.options["max_episode_steps"] == 230


@pytest.mark.parametrize(
    ("env", "options", "remedy"),
    [
        ("gym:MountainCar-v0", {"max_episode_steps": 200}, "-E max_episode_steps=230"),
        (lambda: gymnasium.make("MountainCar-v0"), {}, "gymnasium.make max_episode_steps=230"),
        (lambda: TransformReward(TimeLimit(Corridor(), 200), abs), {}, "lower --max-steps"),
    ],
)
def test_max_steps_over_fixed_time_limit_is_rejected(run, env, options, remedy):
    with pytest.raises(OptionError, match=f"truncates its episodes at 200 steps.*{remedy}"):
        run("random", env, env_options=options, max_steps=230, in_process=True)


@pytest.mark.slow
def test_served_function_reports_its_time_limit(run, serve):
    Path("car.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('MountainCar-v0')")
    with pytest.raises(OptionError, match="truncates its episodes at 200 steps"):
        run("random", serve("env", "car.py:make").address, max_steps=230)
