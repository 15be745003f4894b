"""The state and the helpers that the rules share."""

from collections.abc import Sequence

from rlwire.conformance.rollouts import (
    CheckSetup,
    Rollout,
    RolloutStatistics,
    Trajectory,
    describe_difference,
    plan_run,
)
from rlwire.glue.errors import OptionError, ProtocolError, UserCodeError
from rlwire.glue.interfaces import Capability, Description
from rlwire.glue.loop.plan import PlannedRun
from rlwire.glue.task import Task

# The errors with which a component rejects invalid input. A Python class raises any exception.
REJECTION_ERRORS = OptionError, UserCodeError

_MAX_COMPARED_STEPS = 100


class CheckWarning(Exception):
    """Raised by a rule if the component's behavior is allowed, but is usually a mistake."""


class SkipRule(Exception):
    """Raised by a rule that does not apply to the component."""


class CheckContext:
    """The argument of every rule.

    Attributes:
        setup: The tested component and its partner.
        name: Names the tested component in messages.
        step_count: The number of steps in the longest rollout.
        compared_step_count: The number of steps in a rollout that is compared with another.
        selects_task: Whether the check chooses the tasks for an agent, as there is no `--env`.
        task: Set by the `open` rule.
        statistics: Set by the `steps` rule, for an environment.
    """

    task: Task
    statistics: RolloutStatistics

    def __init__(self, setup: CheckSetup, step_count: int, selects_task: bool = False) -> None:
        self.setup = setup
        self.name: str = setup.tested.factory.name
        self.step_count = step_count
        self.compared_step_count = min(step_count, _MAX_COMPARED_STEPS)
        self.selects_task = selects_task
        self._reference_trajectories: dict[PlannedRun, Trajectory] = {}

    def describe_component(self) -> Description:
        """Return the tested component's description, which may change once a session opens."""
        description: Description = self.setup.tested.factory.describe()
        return description

    def is_repeatable(self) -> bool:
        """Return whether runs with equal seeds are expected to be equal."""
        return self.setup.describe_pair().repeatable

    def require_capability(self, capability: Capability) -> None:
        """Skip the rule unless the component claims `capability`."""
        if capability not in self.describe_component().capabilities:
            raise SkipRule(f"FEATURE_{capability.name} is not claimed")

    def open_rollout(self, runs: Sequence[PlannedRun] = ()) -> Rollout:
        """Open a rollout with a lane for each of `runs`, or else for run 0."""
        return Rollout(self.setup, runs)

    def record_trajectory(self, run: PlannedRun) -> Trajectory:
        """Execute `run` in a session of its own, and return its trajectory."""
        with self.open_rollout([run]) as rollout:
            rollout.step(self.compared_step_count)
        return rollout.trajectories[0]

    def compare_with_reference(self, run: PlannedRun, trajectory: Trajectory) -> str:
        """Describe how `trajectory` differs from that of `run` in isolation, or return ""."""
        if run not in self._reference_trajectories:
            self._reference_trajectories[run] = self.record_trajectory(run)
        return describe_difference(self._reference_trajectories[run], trajectory)

    def verify_no_side_effects(self, rollout: Rollout, operation: str) -> None:
        """Finish and close a `rollout` of run 0, and verify that `operation` did not affect it.

        Args:
            rollout: A rollout during which the rule has made an additional request.
            operation: Names that request in the error, such as "taking a snapshot".
        """
        trajectory = rollout.trajectories[0]
        rollout.step(self.compared_step_count - len(trajectory))
        rollout.close()
        if self.is_repeatable() and (
            difference := self.compare_with_reference(plan_run(0), trajectory)
        ):
            raise ProtocolError(
                f"after {operation}, {difference}. That must not modify the lane or its random "
                "number generator."
            )
