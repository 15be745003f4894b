"""Reads one saved agent from a results directory, and opens frozen sessions of it."""

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlwire.experiment.config.components import Component, make_component
from rlwire.experiment.config.records import Config
from rlwire.experiment.config.specs import BuiltinSpec, CodeSpec, FactoryOptions
from rlwire.experiment.connections.endpoints import Endpoint, LaunchOptions
from rlwire.experiment.storage.run_selection import Selection, StoredRuns
from rlwire.experiment.storage.signatures import create_trust_error, has_own_signature
from rlwire.glue.errors import OptionError, RlwireError, format_sentence
from rlwire.glue.interfaces import Agent, AgentFactory, Capability, RunInfo
from rlwire.glue.loop.plan import Plan, PlannedRun, load_saved_state
from rlwire.glue.numerics.normalization import has_observation_statistics, read_transform
from rlwire.glue.options import format_options
from rlwire.glue.task import Task
from rlwire.glue.transport.address import ClientOptions, read_token

if TYPE_CHECKING:
    from rlwire.agents.frozen.agent import FrozenAgent
    from rlwire.agents.frozen.session import FrozenSession

_log = logging.getLogger("rlwire")


@dataclass(frozen=True)
class SavedAgent:
    """All that is needed to rebuild the agent that one run saved.

    Attributes:
        directory: The results directory.
        config: The stored configuration.
        selection: The run, and why it was chosen.
        component: The agent, with the options that it was trained with.
        planned_run: The run's seeds, with its saved state and normalization statistics.
        missing_trust: How to trust the directory, or "" if it is trusted.
    """

    directory: Path
    config: Config
    selection: Selection
    component: Component
    planned_run: PlannedRun
    missing_trust: str

    @classmethod
    def from_results(
        cls, results: StoredRuns, selection: Selection, code: Any, trust: bool, trust_flag: str
    ) -> SavedAgent:
        """Read the agent of `selection`, and run none of its code.

        Args:
            results: The results that hold it.
            selection: Its configuration and run.
            code: A spec or a class that replaces the stored spec, or None.
            trust: Whether the user trusts the directory.
            trust_flag: What the user must add to trust it, for the error message.
        """
        config = results.manifest.configs[selection.config]
        planned_run = replace(
            results.manifest.seeds.plan_run(selection.run),
            state=results.state(selection.run, selection.config),
            normalization=results.read_normalization(selection.run, selection.config),
        )
        missing_trust = "" if trust or has_own_signature(results.manifest) else trust_flag
        component = _create_agent_component(config, code)
        saved = cls(results.folder, config, selection, component, planned_run, missing_trust)
        saved._check_trust(component)
        return saved

    def create_factory(self, is_served: bool = False) -> AgentFactory:
        """Return the factory of the agent's own class, which imports its code."""
        options = FactoryOptions(is_served=is_served)
        factory: AgentFactory = self.component.spec.create_factory("agent", options)
        return factory

    def load_agent(self, normalize: bool) -> FrozenAgent:
        """Return the agent for use in this process. If `normalize`, it takes raw observations."""
        from rlwire.agents.frozen.agent import AgentOrigin, FrozenAgent
        from rlwire.glue.user_code.global_rngs import borrow_generators

        with borrow_generators():
            factory = self.create_factory()
            session = self.open_session(factory, [self.planned_run.agent_seed], None, normalize)
        description = factory.describe()
        if not factory.builtin and description.version != self.config.agent.version:
            _log.warning(
                "%s was saved by version %s of its code, and is loaded by version %s.",
                self.component.label,
                self.config.agent.version,
                description.version,
            )
        return FrozenAgent(session, description, AgentOrigin(self.config.label, *self.selection))

    def open_session(
        self, factory: AgentFactory, seeds: Sequence[int], task: Task | None, normalize: bool
    ) -> FrozenSession:
        """Open a frozen session.

        Args:
            factory: The result of `create_factory`.
            seeds: For each lane, the seed of the random numbers that the agent draws as it acts.
            task: The task to act in. The default is the one that it was trained on.
            normalize: Whether the session applies the saved statistics to its observations.
        """
        from rlwire.agents.frozen import session

        saved_task = self.read_task(task)
        statistics = self._get_statistics(saved_task, task) if normalize else b""
        # An environment that normalizes takes the statistics, so that they are applied once.
        is_environment_normalizing = bool(task and task.normalizes_observations)
        transform = None
        if not is_environment_normalizing:
            transform = read_transform(statistics, saved_task.observation_space.shape)
        task = task or session.create_raw_task(saved_task, transform)
        if difference := session.find_task_difference(saved_task, task, is_raw=bool(transform)):
            raise OptionError(
                f"this task does not fit the saved agent of {self.config.label}: {difference}."
            )
        with ExitStack() as stack:
            # The greedy policy of a built-in learner serves every lane from one.
            lane_count = 1 if factory.builtin else len(seeds)
            learner = self._open_learner(factory, saved_task, lane_count, stack)
            if Capability.LEARNING not in factory.describe().capabilities:
                raise OptionError(
                    f"{self.component.label} cannot be frozen: it has no method set_learning."
                )
            frozen_session = session.FrozenSession(learner, saved_task, task, transform, seeds)
            stack.pop_all()
        if is_environment_normalizing:
            frozen_session.normalization = statistics
        return frozen_session

    def read_task(self, candidate: Task | None = None) -> Task:
        """Return the task that the agent was trained on.

        Results of formats 1 and 2 hold only the signatures of its spaces. It is then `candidate`
        if that has the same signatures, and otherwise the environment is opened to read it.
        """
        record = self.config.task
        if record and (task := record.decode()):
            return task
        if record and candidate:
            signatures = candidate.observations.signature(), candidate.actions.signature()
            if signatures == (record.observations, record.actions):
                return candidate
        run = self.planned_run
        with self._open_environment() as endpoint:
            seeds = [run.environment_seed], [run.dynamics_seed]
            with endpoint.factory.open(endpoint.component.options, *seeds) as environment:
                environment_task: Task = environment.task
                return environment_task

    def _get_statistics(self, saved_task: Task, task: Task | None) -> bytes:
        """Return the saved statistics if they cover observations, and otherwise no bytes."""
        if has_observation_statistics(self.planned_run.normalization):
            return self.planned_run.normalization
        if saved_task.normalizes_observations:
            _log.warning(
                "The agents in %s were saved without the statistics that normalized their "
                "observations, so they may act poorly.",
                self.directory,
            )
        elif task and task.normalizes_observations:
            raise OptionError(
                f"this environment normalizes its observations, but {self.config.label} was "
                "trained on raw ones."
            )
        return b""

    def _open_learner(
        self, factory: AgentFactory, task: Task, lane_count: int, stack: ExitStack
    ) -> Agent:
        """Every lane has the saved run's seed, from which an agent may derive fixed features."""
        from rlwire.glue.loop.pairing import open_pair

        run = self.planned_run
        runs = [replace(run, normalization=b"")] * lane_count
        budget = self.config.budget.to_loop_budget()
        run_info = RunInfo(run.index, "", budget.resolve_defaults(task).steps)
        seeds = [run.agent_seed] * lane_count
        learner = stack.enter_context(
            factory.open(self.component.options, seeds, task, [run_info] * lane_count)
        )
        needs_environment = learner.wants_model or learner.wants_walks
        if needs_environment and not (factory.builtin and _has_prepared_arrays(run)):
            learner.close()
            with self._open_environment() as endpoint:
                plan = Plan(runs, self.component.options, endpoint.component.options, budget)
                pair = open_pair(plan, factory, endpoint.factory, stack)
                pair.environment.close()
            return pair.agent
        for lane in range(lane_count):
            load_saved_state(learner, lane, run)
        return learner

    def _open_environment(self) -> Endpoint:
        component = self.config.environment.to_local_component("environment")
        self._check_trust(component)
        advice = (
            f"The agents in {self.directory} were saved without all that they need of "
            f"{component.label}. To save them again, run the same agent on that environment with "
            f"--load {self.directory} --evaluate-only --save-agents."
        )
        if component.spec.is_started_by_user and not component.spec.is_server:
            raise OptionError(advice)  # Waiting for the program to connect would block.
        endpoint = Endpoint(component, LaunchOptions(ClientOptions(token=read_token(None))))
        try:
            endpoint.connect()
        except RlwireError as error:
            endpoint.close()
            raise OptionError(f"{format_sentence(error)} {advice}") from None
        return endpoint

    def _check_trust(self, component: Component) -> None:
        if self.missing_trust and (risk := component.spec.describe_risk(component.options)):
            raise create_trust_error(self.directory, risk, self.missing_trust)


def _has_prepared_arrays(run: PlannedRun) -> bool:
    from rlwire.agents.linear.saved_state import has_prepared_arrays

    return has_prepared_arrays(run.state or b"")


def _create_agent_component(config: Config, code: Any) -> Component:
    record = config.agent
    component = record.to_local_component("agent")
    if code is not None:
        component = replace(component, spec=make_component("agent", code, {}, Path.cwd()).spec)
    spec = component.spec
    if isinstance(spec, BuiltinSpec):  # Its effective options, since defaults may have changed.
        options = {
            name: value
            for name, value in (record.options or {}).items()
            if value is not None and name != "basis_version"
        }
        return Component("agent", spec, component.label, format_options(options))
    if not isinstance(spec, CodeSpec):
        raise OptionError(
            f"the agents of {config.label} were trained in {spec.text:.200}, so only that program "
            "can read them. Run it with --load, or if it serves a Python class, set agent to that "
            "class, as in agent=file.py:Name."
        )
    module_name, _, name = spec.text.partition(":")
    if module_name == "__main__" and spec.target is None:  # Other processes get it by value.
        spec = CodeSpec(spec.text, getattr(sys.modules["__main__"], name, None))
    return replace(component, spec=spec)
