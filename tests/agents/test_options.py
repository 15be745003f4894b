"""The names and the documented defaults of the built-in components' options."""

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.agents.builtin import BuiltinAgentFactory
from rlwire.agents.registry import AGENTS, BASES
from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.envs.registry import ENVIRONMENTS
from rlwire.glue.errors import OptionError
from rlwire.glue.options import describe_options, get_option_names
from rlwire.glue.task import Task
from support import assert_same_rows
from support.builtin_sessions import open_agent

LEARNERS = [name for name in AGENTS if name != "random"]
TASKS = {
    "dense": Task(spaces.Box(0, 1, (2,), np.float64), spaces.Discrete(3)),
    "table": Task(spaces.Discrete(5), spaces.Discrete(1), discount=0.9, continuing=True),
    "many actions": Task(spaces.Box(0, 1, (3,), np.float64), spaces.Box(-1, 1, (3,))),
}
# Setting one of these is documented to select the textbook learner or basis.
TEXTBOOK_SWITCHES = ("alpha", "order")


def get_documented_defaults(component):
    """Return each option's default, as `rlwire list` and the reference show it."""
    return {option.name: option.default for option in describe_options(component.options_model)}


def get_effective_options(agent_name, task, options):
    return BuiltinAgentFactory(agent_name).open(options, [0], task).options


def assert_options_are_neutral(agent_name, task, base_options, candidates):
    """Assert that adding any one of `candidates` leaves the effective options unchanged."""
    expected = get_effective_options(agent_name, task, base_options)
    for name, text in candidates.items():
        actual = get_effective_options(agent_name, task, {name: text} | base_options)
        assert actual == expected, f"{name}={text}"


@pytest.mark.parametrize("learner", LEARNERS)
def test_learner_shares_no_option_name_with_any_basis(learner):
    learner_names = set(get_option_names(AGENTS.load(learner).options_model))
    for basis in BASES:
        assert not learner_names & set(get_option_names(BASES.load(basis).options_model)), basis


def test_fitted_q_with_pvf_records_both_options():
    options = {"basis": "pvf", "keep": "latest", "walk_filter": "terminated"}
    effective = get_effective_options("fitted-q", TASKS["dense"], options)
    assert options.items() <= effective.items()


@pytest.mark.parametrize("task", list(TASKS))
@pytest.mark.parametrize("learner", LEARNERS)
def test_documented_learner_default_changes_nothing(learner, task):
    defaults = get_documented_defaults(AGENTS.load(learner))
    assert_options_are_neutral(learner, TASKS[task], {}, defaults)


@pytest.mark.parametrize("basis", list(BASES))
@pytest.mark.parametrize("learner", ["sarsa", "td", "ibp-v", "fitted-q"])
def test_documented_basis_default_changes_nothing(learner, basis):
    defaults = get_documented_defaults(BASES.load(basis))
    for task in (TASKS["dense"], TASKS["many actions"]):
        assert_options_are_neutral(learner, task, {"basis": basis}, defaults)


@pytest.mark.parametrize("name", list(ENVIRONMENTS))
def test_documented_environment_default_changes_nothing(name):
    factory = BuiltinEnvironmentFactory(name)
    expected = factory.open({}, [0], [0]).options
    for option, text in get_documented_defaults(ENVIRONMENTS.load(name)).items():
        assert factory.open({option: text}, [0], [0]).options == expected, f"{option}={text}"


@pytest.mark.parametrize("task", ["dense", "table"])
@pytest.mark.parametrize("basis", list(BASES))
@pytest.mark.parametrize("learner", ["sarsa", "td", "ibp-v", "fitted-q"])
def test_chosen_default_value_changes_nothing(learner, basis, task):
    effective = get_effective_options(learner, TASKS[task], {"basis": basis})
    candidates = {name: text for name, text in effective.items() if name not in TEXTBOOK_SWITCHES}
    assert_options_are_neutral(learner, TASKS[task], {"basis": basis}, candidates)


@pytest.mark.parametrize("options", [{"schedule": "harmonic"}, {"alpha": "auto"}])
def test_documented_default_gives_same_rows(run, options):
    flags = {"runs": 1, "episodes": 3}
    expected = run("sarsa", "mountain-car", **flags)
    assert_same_rows(run("sarsa", "mountain-car", agent_options=options, **flags), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon_end": 0.1}, "epsilon_end=0.1 needs epsilon_steps"),
        ({"epsilon_steps": 9}, "epsilon_steps=9 needs a number for epsilon"),
        ({"alpha": 0.1, "alpha_end": 0.01}, "alpha_end=0.01 needs alpha_steps"),
    ],
)
def test_incomplete_schedule_is_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        open_agent("sarsa", TASKS["dense"], **options)
