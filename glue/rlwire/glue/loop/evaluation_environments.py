"""The environment instance in which a run is evaluated, with one class per `EvaluationRule`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import override

from rlwire.glue.errors import OptionError, UnsupportedError, UserCodeError, format_error
from rlwire.glue.interfaces import Description, Environment, SnapshotSupport
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.events import INCOMPLETE_SNAPSHOT_METRIC, EvaluationRule, Event, Metrics
from rlwire.glue.loop.hooks import Hook, Pause
from rlwire.glue.loop.pairing import Pair
from rlwire.glue.loop.snapshot_check import EnvironmentSnapshotCheck


class EvaluationEnvironment(Hook, ABC):
    """Provides the environment session for each evaluation of a plan."""

    rule: EvaluationRule
    supports_mid_episode = True  # Whether an evaluation may start during a training episode.
    uses_seeds = True  # Whether `start_evaluation` reads its `seeds`.

    def __init__(self, pair: Pair) -> None:
        self._pair = pair

    @abstractmethod
    def start_evaluation(
        self, lanes: Sequence[int], seeds: Sequence[int], is_final: bool
    ) -> Environment:
        """Return a session whose `lanes` are ready for a reset, with frozen normalization.

        Args:
            lanes: The lanes to evaluate.
            seeds: The seed of this evaluation, for every lane of the plan.
            is_final: Whether training is over.
        """

    def end_evaluation(self, is_final: bool) -> Iterable[Event]:
        """Release the session of `start_evaluation`."""
        return ()

    @override
    def snapshot(self, lane: int) -> bytes | None:
        # Hooks are stored by class name, so a run cannot resume under another rule.
        return self.rule.encode()

    def _get_normalization(self, lanes: Sequence[int]) -> dict[int, bytes]:
        training = self._pair.environment
        if not training.has_normalization:
            return {}
        return {lane: training.get_normalization(lane) for lane in lanes}


def _set_normalization(
    environment: Environment, statistics_by_lane: dict[int, bytes], frozen: bool
) -> None:
    for lane, statistics in statistics_by_lane.items():
        environment.set_normalization(lane, statistics, frozen)


class StationaryEnvironment(EvaluationEnvironment):
    """One second instance for all evaluations, since its episodes are independent."""

    rule = "fresh"
    uses_seeds = False

    def __init__(self, pair: Pair, session: Environment | None = None) -> None:
        super().__init__(pair)
        self._session = session

    @override
    def start_evaluation(
        self, lanes: Sequence[int], seeds: Sequence[int], is_final: bool
    ) -> Environment:
        statistics = self._get_normalization(lanes)
        if is_final:  # A server then needs only one session at a time.
            self._pair.close_with_notice(self._pair.environment.close)
            self._session = self._session or self._pair.open_environment(for_evaluation=True)
        session = self._get_session()
        _set_normalization(session, statistics, frozen=True)
        return session

    @override
    def snapshot(self, lane: int) -> bytes | None:
        if not (self._session and self._session.snapshots):
            return self.rule.encode()
        session_snapshot = self._session.snapshot(lane)
        return self.rule.encode() + session_snapshot if session_snapshot else None

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        if session_snapshot := snapshot.removeprefix(self.rule.encode()):
            self._get_session().restore(lane, session_snapshot)

    def _get_session(self) -> Environment:
        self._session = self._session or _open_second_instance(self._pair)
        return self._session


class FreshEnvironment(EvaluationEnvironment):
    """A new instance for each evaluation, so that no evaluation affects a later one."""

    rule = "fresh"

    def __init__(self, pair: Pair, first_session: Environment) -> None:
        super().__init__(pair)
        self._session = first_session
        self._unused_seeds: Sequence[int] = [run.evaluation_seed for run in pair.plan.runs]

    @override
    def start_evaluation(
        self, lanes: Sequence[int], seeds: Sequence[int], is_final: bool
    ) -> Environment:
        if seeds != self._unused_seeds:
            self._pair.close_with_notice(self._session.close)
            self._session = self._pair.open_separate_environment(seeds)
        self._unused_seeds = ()
        if self._session.can_reseed:  # For generators that the code seeds with a constant.
            for lane in lanes:
                self._session.reseed(lane, seeds[lane])
        _set_normalization(self._session, self._get_normalization(lanes), frozen=True)
        return self._session


class RestoredEnvironment(EvaluationEnvironment):
    """A second instance, restored from the training instance and reseeded for each evaluation."""

    rule = "snapshot"

    def __init__(
        self, pair: Pair, loop: EpisodeLoop, session: Environment, initial_snapshots: list[bytes]
    ) -> None:
        super().__init__(pair)
        self.supports_mid_episode = session.snapshots == SnapshotSupport.ANY_STEP
        self._session = session
        self._lane_state = loop.lane_state
        self._latest_snapshots = initial_snapshots  # By lane.
        self._check = EnvironmentSnapshotCheck(pair, loop)
        self._outdated_runs: set[int] = set()

    @override
    def get_pause(self) -> Pause | None:
        return self._check.get_pause()

    @override
    def on_advance(self) -> Iterable[Event]:
        return self._check.on_advance()

    @override
    def start_evaluation(
        self, lanes: Sequence[int], seeds: Sequence[int], is_final: bool
    ) -> Environment:
        for lane in lanes:
            self._restore_latest_state(lane)
            if self._session.can_reseed:
                self._session.reseed(lane, seeds[lane])
        _set_normalization(self._session, self._get_normalization(lanes), frozen=True)
        return self._session

    @override
    def end_evaluation(self, is_final: bool) -> Iterator[Event]:
        if not is_final:
            return
        incomplete_runs = self._outdated_runs
        if not (yield from self._check.replay_steps(self._session)):
            incomplete_runs = set(self._pair.run_indices)
            self._pair.add_notice(
                f"a second instance of {self._pair.environments.name} did not reproduce the "
                "training transitions after it was restored. Either it is nondeterministic, or its "
                "snapshot omits state, such as that of a C library, for which evaluation used the "
                "second instance's own values. Implement get_snapshot and set_snapshot to save it."
            )
        for run, steps in self._lane_state[["run", "steps"]].tolist():
            if run in incomplete_runs:
                yield Metrics(INCOMPLETE_SNAPSHOT_METRIC, [steps], [run], [1.0])

    def _restore_latest_state(self, lane: int) -> None:
        try:
            if snapshot := self._pair.environment.snapshot(lane):
                self._session.restore(lane, snapshot)
                self._latest_snapshots[lane] = snapshot
                return
        except OptionError:  # Some objects can be pickled, but not unpickled.
            pass
        self._session.restore(lane, self._latest_snapshots[lane])
        run, steps = self._lane_state[["run", "steps"]][lane].item()
        if run not in self._outdated_runs:
            self._outdated_runs.add(run)
            self._pair.add_notice(
                f"the snapshot of {self._pair.environments.name} failed at step {steps:,} of run "
                f"{run}. Where that happens, evaluation starts from the last one that succeeded."
            )


class SharedEnvironment(EvaluationEnvironment):
    """The training instance, which is restored after each evaluation if it takes snapshots."""

    rule = "shared"

    def __init__(self, pair: Pair, loop: EpisodeLoop) -> None:
        super().__init__(pair)
        self.supports_mid_episode = pair.environment.snapshots == SnapshotSupport.ANY_STEP
        self._in_episode = loop.lane_state["in_episode"]
        self._snapshots: dict[int, bytes] = {}
        self._statistics: dict[int, bytes] = {}

    @override
    def start_evaluation(
        self, lanes: Sequence[int], seeds: Sequence[int], is_final: bool
    ) -> Environment:
        environment = self._pair.environment
        self._snapshots = {}
        if environment.snapshots and not is_final:
            self._snapshots = {lane: environment.snapshot(lane) for lane in lanes}
        for lane in lanes:
            # Without a snapshot to restore, training would continue from the evaluation seed.
            if environment.can_reseed and (is_final or self._snapshots.get(lane)):
                environment.reseed(lane, seeds[lane])
        self._statistics = self._get_normalization(lanes)
        _set_normalization(environment, self._statistics, frozen=True)
        return environment

    @override
    def end_evaluation(self, is_final: bool) -> Iterable[Event]:
        environment = self._pair.environment
        _set_normalization(
            environment, self._statistics, frozen=bool(self._pair.agent.normalization)
        )
        for lane, snapshot in self._snapshots.items():
            try:
                if not snapshot:
                    raise OptionError("its snapshot failed.")
                environment.restore(lane, snapshot)
            except OptionError as error:
                message = f"the environment cannot be restored after an evaluation: {error}"
                if self._in_episode[lane]:
                    raise OptionError(message) from None
                self._pair.add_notice(message)
        return ()


def create_evaluation_environment(
    pair: Pair, loop: EpisodeLoop, description: Description
) -> EvaluationEnvironment:
    """Choose the rule for all evaluations of `pair`. Call it before any run is restored.

    Args:
        pair: The sessions, with a plan that has evaluation episodes.
        loop: The training loop.
        description: The description of the environment.
    """
    plan = pair.plan
    is_periodic = bool(plan.evaluate_every or plan.evaluate_steps) and not plan.evaluate_only
    allows_two_sessions = description.max_sessions > 1
    can_open_later = not is_periodic or (allows_two_sessions and not description.isolated)
    if pair.task.stationary and can_open_later:
        return StationaryEnvironment(pair)
    session = _try_open_second_instance(pair) if allows_two_sessions else None
    if not session and is_periodic and plan.num_envs > 1:
        raise OptionError(
            f"with --num-envs {plan.num_envs}, evaluation during training needs one more instance "
            f"of {pair.environments.name}, which could not be opened. Use fewer copies."
        )
    if not session:
        # Without training, the first instance can be replaced by one with the evaluation seeds.
        return StationaryEnvironment(pair) if plan.evaluate_only else SharedEnvironment(pair, loop)
    if pair.task.stationary:
        return StationaryEnvironment(pair, session)
    required_support = SnapshotSupport.BETWEEN_EPISODES
    # A run with copies is evaluated in mid-episode, as is one whose episode never ends.
    is_mid_episode = is_periodic if pair.is_single_episode else plan.num_envs > 1
    if is_mid_episode:
        required_support = SnapshotSupport.ANY_STEP
    if min(pair.environment.snapshots, session.snapshots) < required_support:
        return FreshEnvironment(pair, session)
    initial_snapshots = [pair.environment.snapshot(lane) for lane in range(len(plan.runs))]
    try:
        if all(initial_snapshots):
            session.restore(0, initial_snapshots[0])
            return RestoredEnvironment(pair, loop, session, initial_snapshots)
    except OptionError as error:
        pair.add_notice(f"evaluation uses a new environment, since it cannot be restored: {error}")
    pair.close_with_notice(session.close)
    return FreshEnvironment(pair, _open_second_instance(pair))


def _open_second_instance(pair: Pair) -> Environment:
    return pair.open_separate_environment([run.evaluation_seed for run in pair.plan.runs])


def _try_open_second_instance(pair: Pair) -> Environment | None:
    try:
        return _open_second_instance(pair)
    except UnsupportedError:
        return None
    except UserCodeError as error:  # The first instance holds a device, a port or a license.
        if not pair.plan.evaluate_only:
            pair.add_notice(
                "evaluation shares the training environment, because a second instance failed to "
                f"open: {format_error(error)}"
            )
        return None
