"""Opens the agent and environment sessions of a plan, and prepares them for the first step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from rlwire.glue.errors import OptionError, ProtocolError, RlwireError, format_error
from rlwire.glue.interfaces import (
    AgentFactory,
    Environment,
    EnvironmentFactory,
    RunInfo,
    SnapshotSupport,
)
from rlwire.glue.loop.action_replay import ActionReplayEnvironment
from rlwire.glue.loop.copies import open_copies
from rlwire.glue.loop.copy_planning import check_step_budget, list_lane_runs
from rlwire.glue.loop.events import Event, Notice, Progress
from rlwire.glue.loop.games.lineup import select_agent_factory
from rlwire.glue.loop.games.match import wrap_if_game
from rlwire.glue.loop.games.plans import check_game_plan
from rlwire.glue.loop.games.roster import Roster
from rlwire.glue.loop.plan import Plan, PlannedRun, load_saved_state
from rlwire.glue.loop.reconnection import ReconnectingEnvironment
from rlwire.glue.loop.walks import take_walks
from rlwire.glue.validation.sessions import open_agent, open_environment, open_separate_environment


class Pair:
    """An agent session and an environment session, with one lane for each run of `plan`.

    With `plan.num_envs`, the training sessions have one lane for each copy instead.

    `sessions` closes every session that the pair opens. Exhaust `prepare` before the first step.

    With `may_reconnect`, each session of an environment that is not repeatable is a
    `ReconnectingEnvironment`, whose caller must handle `EpisodesLostError`.
    """

    def __init__(
        self,
        plan: Plan,
        agents: AgentFactory,
        environments: EnvironmentFactory,
        sessions: ExitStack,
        may_reconnect: bool = False,
    ) -> None:
        self.plan = plan
        self.agents = agents
        self.environments = environments
        self.run_indices = [run.index for run in plan.runs]
        self.sampling_steps = 0
        self._sessions = sessions
        self._may_reconnect = may_reconnect
        self._notices: list[Notice] = []
        self._dynamics_seeds = [run.dynamics_seed for run in plan.runs]
        self._agent_normalization = b""
        self.environment = self.open_environment()
        self.task = self.environment.task
        self.budget = plan.budget.resolve_defaults(self.task)
        check_game_plan(plan, self.task)
        check_step_budget(self.budget.steps, plan.num_envs)
        if plan.num_envs > 1:
            self.environment = self._enable_mid_episode_snapshots(self.environment, plan.num_envs)
        lane_runs = list_lane_runs(plan)
        seeds = [run.agent_seed for run in lane_runs]
        runs = [
            RunInfo(run.index, run.folder, self.budget.steps, plan.num_envs) for run in lane_runs
        ]
        agent_task = plan.create_agent_task(self.task)
        agents = select_agent_factory(agents, self.task)
        self.agent = sessions.enter_context(
            open_agent(agents, plan.agent_options, seeds, agent_task, runs=runs)
        )
        plan.check_offline_support(self.agent, agents.name)
        if self.agent.normalization and self.environment.has_normalization:
            self._agent_normalization = self.agent.normalization
            self._load_normalization(self.environment, lane_runs, frozen=True)
        if self.agent.wants_model and not self.task.has_model:
            raise ProtocolError(f"{agents.name} asked for a model, which this task does not offer.")

    @property
    def snapshots(self) -> SnapshotSupport:
        """The points at which both sessions can take a snapshot."""
        return min(self.agent.snapshots, self.environment.snapshots)

    @property
    def is_single_episode(self) -> bool:
        """Whether each run is one episode, which only the step budget ends."""
        return self.task.continuing and not self.budget.max_steps

    def prepare(self) -> Iterator[Progress]:
        """Send the agent its model, walks and saved states. Yield heartbeats meanwhile."""
        if self.agent.wants_model or self.agent.wants_walks:
            yield from self._send_model_and_walks()
        for lane, run in enumerate(self.plan.runs):
            load_saved_state(self.agent, lane, run)

    def open_environment(self, for_evaluation: bool = False) -> Environment:
        """Open an environment session, and load each run's normalization statistics into it.

        Args:
            for_evaluation: Whether to use the evaluation seeds and to freeze the statistics.
        """
        runs = self.plan.runs if for_evaluation else list_lane_runs(self.plan)
        seeds = [run.evaluation_seed if for_evaluation else run.environment_seed for run in runs]
        open_session = open_copies if len(runs) > len(self.plan.runs) else open_environment
        environment = self._enter_environment(
            open_session, seeds, [run.dynamics_seed for run in runs]
        )
        if environment.has_normalization:
            self._load_normalization(environment, runs, frozen=for_evaluation)
        elif any(run.normalization for run in runs):
            self.add_notice(
                "the loaded agent was trained with normalized observations or rewards, but "
                f"{self.environments.name} has no normalization statistics to load."
            )
        return wrap_if_game(environment, self.environments.name)

    def open_separate_environment(self, seeds: Sequence[int]) -> Environment:
        """Open a second instance of the environment, with the runs' dynamics seeds."""
        environment = self._enter_environment(
            open_separate_environment, seeds, self._dynamics_seeds
        )
        if self.plan.num_envs > 1 and not self.task.stationary:  # It restores training's snapshots.
            return self._enable_mid_episode_snapshots(environment, len(seeds))
        return wrap_if_game(environment, self.environments.name, is_second_instance=True)

    def complete_events(self, events: Iterator[Event]) -> Iterator[Event]:
        """Return `events`, with each player's rows if the task is a game."""
        if isinstance(self.agent, Roster):
            return self.agent.score_log.add_player_rows(events)
        return events

    def add_notice(self, text: str) -> None:
        """Queue a `Notice` for `take_notices`, unless an equal one is queued."""
        if Notice(text) not in self._notices:
            self._notices.append(Notice(text))

    def take_notices(self) -> list[Notice]:
        """Return the notices that were queued since the last call."""
        notices = self._notices
        self._notices = []
        return notices

    def close_with_notice(self, close: Callable[[], object]) -> None:
        """Call `close`. An error becomes a notice, since the session has done its work."""
        try:
            close()
        except RlwireError as error:
            self.add_close_notice(error)

    def add_close_notice(self, error: RlwireError) -> None:
        """Queue a notice about an `error` that a session raised during its cleanup."""
        self.add_notice(
            f"{format_error(error).rstrip('.')}. That was on closing, so the runs are kept."
        )

    def _enter_environment(
        self,
        open_session: Callable[..., Environment],
        seeds: Sequence[int],
        dynamics_seeds: Sequence[int],
    ) -> Environment:
        def open_with_seeds(seeds: Sequence[int]) -> Environment:
            options = self.plan.environment_options
            return open_session(self.environments, options, seeds, dynamics_seeds)

        session = self._sessions.enter_context(open_with_seeds(seeds))
        task = session.task
        if not self._may_reconnect or task.is_game:
            return session
        # A program says whether it is repeatable only as its session opens.
        if self.environments.get_known_description().repeatable:
            return session
        environment = ReconnectingEnvironment(
            session, self.environments, open_with_seeds, len(seeds)
        )
        max_steps = self.plan.budget.resolve_defaults(task).max_steps
        environment.counts_steps_as_progress = task.continuing and not max_steps
        return self._sessions.enter_context(environment)

    def _enable_mid_episode_snapshots(self, session: Environment, lane_count: int) -> Environment:
        # An episode that never ends would have to be replayed from the start of the run.
        can_replay = not (self.is_single_episode or isinstance(session, ReconnectingEnvironment))
        if session.snapshots == SnapshotSupport.BETWEEN_EPISODES and can_replay:
            return ActionReplayEnvironment(session, lane_count)
        return session

    def _load_normalization(
        self, environment: Environment, runs: Sequence[PlannedRun], frozen: bool
    ) -> None:
        for lane, run in enumerate(runs):
            try:
                if self._agent_normalization:
                    environment.set_normalization(lane, self._agent_normalization, frozen=True)
                elif run.normalization:
                    environment.set_normalization(lane, run.normalization, frozen)
            except OptionError as error:
                raise OptionError(
                    f"run {run.index} cannot load its normalization statistics: {error}"
                ) from None

    def _send_model_and_walks(self) -> Iterator[Progress]:
        plan = self.plan
        agent = self.agent
        all_lanes = np.arange(len(plan.runs), dtype=np.int32)
        lane_groups = list(all_lanes[:, None]) if self.task.own_dynamics else [all_lanes]
        models = [
            self.environment.model(int(lanes[0])) if agent.wants_model else None
            for lanes in lane_groups
        ]
        self.environment.close()  # Walks need a session, and a server may allow only one.
        for lanes, model in zip(lane_groups, models, strict=True):
            walks = None
            if agent.wants_walks:
                seed = plan.runs[lanes[0]].dynamics_seed
                walks = yield from take_walks(
                    self.environments, plan.environment_options, self.task, agent.wants_walks, seed
                )
                self.sampling_steps += len(walks.lanes)
            agent.prepare(lanes, model, walks)
            yield Progress(0)
        self.environment = self.open_environment()


def open_pair(
    plan: Plan, agents: AgentFactory, environments: EnvironmentFactory, sessions: ExitStack
) -> Pair:
    """Return a `Pair` that is ready for its first step."""
    pair = Pair(plan, agents, environments, sessions)
    for _ in pair.prepare():
        pass
    return pair
