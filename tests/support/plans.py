"""Executes plans in the test process, and extracts tables from their events."""

from dataclasses import replace

from rlwire.agents.builtin import BuiltinAgentFactory
from rlwire.agents.user_code.factory import PythonAgentFactory
from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.envs.gymnasium.factory import GymEnvironmentFactory
from rlwire.glue.interfaces import SessionFactory
from rlwire.glue.loop.events import Episodes, Metrics, Notice, Opened, Snapshot
from rlwire.glue.loop.execution import execute
from rlwire.glue.loop.plan import Budget, Plan, PlannedRun


class InProcessEnvironmentFactory(GymEnvironmentFactory):
    """Opens the second instance in this process, since no other can import a test module."""

    def open_separate(self, options, seeds, dynamics_seeds):
        return self.open(options, seeds, dynamics_seeds)


def create_factories(agent, env, served=False):
    """Each of `agent` and `env` is a spec, a class, a function or a factory."""
    return (
        _create_factory(agent, BuiltinAgentFactory, PythonAgentFactory, served),
        _create_factory(env, BuiltinEnvironmentFactory, InProcessEnvironmentFactory, served),
    )


def _create_factory(component, builtin_type, user_type, served):
    if isinstance(component, SessionFactory):
        return component
    if not isinstance(component, str):
        return user_type(f"test:{component.__name__}", component, served)
    return user_type(component, None, served) if ":" in component else builtin_type(component)


def generate_events(agent, env, *, served=False, snapshot=None, run=None, **settings):
    """Execute one run. `settings` are the fields of `Budget` and `Plan`."""
    budget = Budget(*(settings.pop(name, 0) for name in ("episodes", "steps", "max_steps")))
    run = replace(run or PlannedRun.from_seed(0, 0), snapshot=snapshot)
    agents, environments = create_factories(agent, env, served)
    with agents, environments:
        yield from execute(Plan([run], budget=budget, **settings), agents, environments)


def execute_run(agent, env, **settings):
    return list(generate_events(agent, env, **settings))


def select_events(events, event_type):
    return [event for event in events if isinstance(event, event_type)]


def get_opened(events):
    (opened,) = select_events(events, Opened)
    return opened


def get_column(events, name="return", evaluation=False):
    tables = [
        event.rows for event in select_events(events, Episodes) if event.evaluation == evaluation
    ]
    return [value for rows in tables for value in rows[name].tolist()]


def get_trained_steps(events):
    return [steps for event in select_events(events, Episodes) for steps in event.trained_steps]


def get_metric(events, name):
    """Return the `(step, value)` rows of a metric."""
    matches = [event for event in select_events(events, Metrics) if event.name == name]
    return [row for event in matches for row in zip(event.steps, event.values, strict=True)]


def get_notices(events):
    return [event.text for event in select_events(events, Notice)]


def find_snapshot_indices(events):
    return [index for index, event in enumerate(events) if isinstance(event, Snapshot)]
