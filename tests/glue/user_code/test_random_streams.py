"""The random numbers of a user's code depend only on the run's seed."""

import itertools
import multiprocessing
import random
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.agents.user_code.factory import PythonAgentFactory
from rlwire.envs.gymnasium.factory import GymEnvironmentFactory
from rlwire.glue.errors import Diverged, UserCodeError
from rlwire.glue.loop.plan import PlannedRun
from support.cases import Agent, ChdirWalk, GlobalSeedAgent, Walk
from support.plans import execute_run, get_column

DRAWS = {
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "gaussian": lambda: np.random.randn() % 1,
    "gauss": lambda: random.gauss() % 1,
    "unseeded": lambda: np.random.default_rng().random(),
}


def make_drawing_agent(draw, drawn, first_draw_episode=0):
    class Drawing(Agent):
        episode_count = 0

        def start(self, observation):
            self.episode_count += self.learning
            if self.episode_count > first_draw_episode:
                number = draw()
                if self.learning:
                    drawn.append(number)
            return 1

        learning = True

        def set_learning(self, learning):
            self.learning = learning

    return Drawing


def make_drawing_env(draw):
    class Noisy(Walk):
        def step(self, action):
            position, _, *rest = super().step(action)
            return position, draw(), *rest

    return Noisy


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_component_draws_do_not_depend_on_other_component(draw):
    class Shareable(Agent):
        shareable = True

    class ShareableWalk(Walk):
        shareable = True

    alone = []
    together = []
    other_run = []
    execute_run(make_drawing_agent(draw, alone), ShareableWalk, episodes=20)
    returns = get_column(execute_run(Shareable, make_drawing_env(draw), episodes=20))
    both = execute_run(make_drawing_agent(draw, together), make_drawing_env(draw), episodes=20)
    assert (together, get_column(both)) == (alone, returns)
    execute_run(
        make_drawing_agent(draw, other_run),
        ShareableWalk,
        run=PlannedRun.from_seed(0, 1),
        episodes=20,
    )
    assert len({*alone, *other_run}) == 400


@pytest.mark.parametrize("name", ["random", "numpy"])
def test_late_first_draw_starts_environment_stream(name):
    calls = itertools.count()
    draw = DRAWS[name]
    task = make_drawing_env(lambda: draw() if next(calls) == 199 else 0)
    returns = get_column(execute_run(make_drawing_agent(draw, []), task, episodes=20))
    seed = PlannedRun.from_seed(0, 0).environment_seed % 2**32
    generator = random.Random(seed) if name == "random" else np.random.RandomState(seed)
    assert returns == [0] * 19 + [generator.random()]


@pytest.mark.slow
@pytest.mark.parametrize("first_draw_episode", [0, 150])
def test_evaluation_does_not_advance_training_streams(first_draw_episode):
    plain = []
    evaluated = []
    task = make_drawing_env(random.random)
    before = execute_run(
        make_drawing_agent(np.random.rand, plain, first_draw_episode), task, episodes=30
    )
    flags = {"episodes": 30, "evaluation_episodes": 2, "evaluate_every": 4, "served": True}
    execute_run(make_drawing_agent(np.random.rand, evaluated, first_draw_episode), Walk, **flags)
    assert plain == evaluated and len(plain) == 300 - first_draw_episode
    repeated = execute_run(
        make_drawing_agent(np.random.rand, [], first_draw_episode),
        task,
        **flags | {"served": False},
    )
    assert get_column(repeated) == get_column(before)


def test_caller_generators_and_directory_are_restored(tmp_path):
    random.seed(5)
    np.random.seed(5)
    execute_run(GlobalSeedAgent, ChdirWalk, episodes=1)
    assert random.random() == random.Random(5).random()
    assert np.random.rand() == np.random.RandomState(5).rand()
    assert Path.cwd() == tmp_path


def test_caller_gets_system_entropy_after_run():
    entropy = []
    for _ in range(2):
        execute_run(GlobalSeedAgent, Walk, episodes=1)
        entropy.append(np.random.SeedSequence().entropy)
    assert entropy[0] != entropy[1]


@pytest.mark.parametrize(
    "expression", ["np.random.default_rng()", "np.random.RandomState(1)", "Random(1)"]
)
def test_module_level_generator_is_seeded_for_each_run(expression):
    source = (
        "import numpy as np; from random import Random; from support.cases import Walk\n"
        f"GENERATORS = {{'nested': [{expression}]}}\n"
        "OFFSET = np.random.rand()\n"
        "class Noisy(Walk):\n"
        "    def step(self, action):\n"
        "        return 0, OFFSET + GENERATORS['nested'][0].random(), True, False, {}\n"
    )
    returns = {}
    for file in "first.py", "second.py":  # Each is imported anew, as in another worker.
        Path(file).write_text(source)
        returns[file] = [
            get_column(
                execute_run(
                    Agent, f"{file}:Noisy", run=PlannedRun.from_seed(0, run_index), episodes=1
                )
            )[0]
            for run_index in (0, 1)
        ]
    assert returns["first.py"] == returns["second.py"]
    assert len(set(returns["first.py"])) == 2


def test_library_generator_is_seeded_for_each_run(monkeypatch, tmp_path):
    (site_directory := tmp_path / "site-packages").mkdir()
    (site_directory / "noise_library.py").write_text("import random\nRNG = random.Random()")
    monkeypatch.syspath_prepend(site_directory)
    Path("noisy.py").write_text(
        "import noise_library; from support.cases import Walk\n"
        "class Noisy(Walk):\n"
        "    def step(self, action):\n"
        "        return 0, noise_library.RNG.random(), True, False, {}\n"
    )
    first, second, repeated = (
        get_column(
            execute_run(Agent, "noisy.py:Noisy", run=PlannedRun.from_seed(0, run_index), episodes=1)
        )
        for run_index in (0, 1, 0)
    )
    assert first == repeated != second


def test_module_level_generator_of_agent_does_not_affect_environment():
    Path("holder.py").write_text(
        "import numpy; from support.cases import Agent; RNG = numpy.random.default_rng()"
    )
    env = make_drawing_env(DRAWS["unseeded"])
    plain, with_generator = (
        get_column(execute_run(agent, env, episodes=1)) for agent in (Agent, "holder.py:Agent")
    )
    assert plain == with_generator


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forks_of_run_get_distinct_repeatable_entropy():
    def draw_in_child():
        context = multiprocessing.get_context("fork")
        queue = context.SimpleQueue()
        child = context.Process(target=lambda: queue.put(DRAWS["unseeded"]()))
        child.start()
        child.join()
        return queue.get()

    first, repeated = (
        get_column(execute_run(Agent, make_drawing_env(draw_in_child), episodes=2, max_steps=1))
        for _ in range(2)
    )
    assert first == repeated and first[0] != first[1]


def test_code_is_isolated_unless_shareable():
    class Shared(Agent):
        shareable = True

    assert PythonAgentFactory("cases:Agent", Agent).describe().isolated
    assert not PythonAgentFactory("here:Shared", Shared).describe().isolated
    for spec, is_builtin in [("support.cases:Walk", False), ("gym:CartPole-v1", True)]:
        factory = GymEnvironmentFactory(spec)
        with factory.open({}, [0], [0]) as session:
            assert (factory.describe().isolated, session.task.stationary) == (
                not is_builtin,
                is_builtin,
            )


@pytest.mark.parametrize("failure_mode", ["raises", "choice", "box"])
def test_agent_that_raises_diverged_or_returns_nan_has_diverged(failure_mode):
    class DivergingAgent(Agent):
        def step(self, reward, observation):
            if observation == 4 and failure_mode == "raises":
                raise Diverged
            return np.nan if observation == 4 else 1

    class Continuous(Walk):
        action_space = spaces.Box(0, 1, (1,))

    events = execute_run(DivergingAgent, Continuous if failure_mode == "box" else Walk, episodes=3)
    assert get_column(events, "steps") == [4] and events[-1].diverged == [True]


def test_user_error_includes_full_traceback():
    class RaisingAgent(Agent):
        def start(self, observation):
            return self.choose()

        def choose(self):
            return 1 / 0

    with pytest.raises(UserCodeError, match=r"ZeroDivisionError.* in choose\)") as caught:
        execute_run(RaisingAgent, Walk, episodes=1)
    text = caught.value.traceback
    assert "return self.choose()" in text and "return 1 / 0" in text and "session.py" not in text
