"""Opens one run of each configuration, so that mistakes show before anything is written."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from rlwire.experiment.config.inputs import ConfigInput
from rlwire.experiment.config.records import ConfigMetadata
from rlwire.experiment.config.specs import GymSpec, Spec
from rlwire.experiment.metadata import ComponentChangedError, FileDigests, merge_preflight
from rlwire.experiment.scheduling.executors import Executor
from rlwire.experiment.scheduling.failures import EARLY_RUN_COUNT
from rlwire.experiment.scheduling.pool import ExecutorPool
from rlwire.experiment.storage.migration import STEP_LIMIT_OPTION
from rlwire.experiment.work_item import ConnectedEvent, PreflightEvent, run_plan, run_preflight
from rlwire.experiment.work_item_builder import WorkItemBuilder
from rlwire.glue.errors import OptionError, UserCodeError
from rlwire.glue.loop.events import Episodes
from rlwire.glue.loop.plan import Budget

EpisodeSummary = tuple[int, float]  # An episode's steps and its return.


class Preflight:
    """Tries configurations on the pool's local executor.

    Args:
        pool: Supplies the executors, and learns each replica's capacity.
        items: Makes the work items.
        timeout: The time after which no further seed is tried for a constructor that fails.
    """

    def __init__(self, pool: ExecutorPool, items: WorkItemBuilder, timeout: float) -> None:
        self._pool = pool
        self._items = items
        self._timeout = timeout
        self._file_digests = FileDigests()

    def probe_config(self, config: ConfigInput, runs: Sequence[int]) -> PreflightEvent:
        """Open one of `runs` on every replica, and return what the first replicas showed."""
        first_specs = [component.spec for component in config.components]
        event = self._open_run(self._pool.local_executor, config, runs, first_specs)
        for position in range(1, max(len(component.specs) for component in config.components)):
            specs = [
                component.specs[position % len(component.specs)] for component in config.components
            ]
            self._check_replicas(config, runs, specs, event)
        return event

    def merge_observations(
        self, config: ConfigInput, metadata: ConfigMetadata, event: PreflightEvent
    ) -> tuple[ConfigInput, ConfigMetadata]:
        """Return `config` with any options that must be pinned, and `metadata` with `event`.

        Raises:
            ComponentChangedError: If `event` or a named file differs from `metadata`.
        """
        if metadata.environment.options is None:
            config, event = _raise_step_limit(config, event)
        metadata = self._file_digests.merge_digests(config, metadata)
        return config, merge_preflight(config, metadata, event)

    def replay_episodes(
        self, config: ConfigInput, run: int, budget: Budget
    ) -> list[EpisodeSummary]:
        """Return the training episodes of `run` under `budget`, and store nothing."""
        item = self._items.build_item(run_plan, config, [run])
        plan = replace(item.plan, budget=budget, record=False, save_agents=False)
        if not (plan.evaluate_every or plan.evaluate_steps):  # Only these can affect training.
            plan = replace(plan, evaluation_episodes=0)
        episodes: list[EpisodeSummary] = []
        for event in self._pool.local_executor.execute_item(replace(item, plan=plan)):
            if isinstance(event, Episodes) and not event.evaluation:
                episodes += event.rows[["steps", "return"]].tolist()
        return episodes

    def _check_replicas(
        self, config: ConfigInput, runs: Sequence[int], specs: list[Spec], expected: PreflightEvent
    ) -> None:
        # The first executor must not keep a program running that another will start for itself.
        starts_program = any(spec.command for spec in specs)
        pool = self._pool
        with pool.create_local_executor() if starts_program else nullcontext() as executor:
            event = self._open_run(executor or pool.local_executor, config, runs, specs)
        try:
            merge_preflight(config, merge_preflight(config, ConfigMetadata(), expected), event)
        except ComponentChangedError as error:
            pair = " on ".join(spec.text for spec in specs)
            raise OptionError(
                f"replicas must be identical, but {pair} differs from the first: "
                f"{error.difference}."
            ) from None

    def _open_run(
        self, executor: Executor, config: ConfigInput, runs: Sequence[int], specs: list[Spec]
    ) -> PreflightEvent:
        """Try several runs, since a constructor may fail for only some seeds."""
        errors = []
        deadline = time.monotonic() + self._timeout
        for run in runs[:EARLY_RUN_COUNT]:
            last_event = None
            try:
                for event in executor.execute_item(
                    self._items.build_item(run_preflight, config, [run], specs)
                ):
                    last_event = event
            except UserCodeError as error:
                errors.append(error)
            if isinstance(last_event, PreflightEvent):  # Any error came only as it closed.
                self._pool.record_capacity(specs, last_event)
                return last_event
            if not isinstance(last_event, ConnectedEvent) or time.monotonic() > deadline:
                break
        raise errors[0]


def _raise_step_limit(
    config: ConfigInput, event: PreflightEvent
) -> tuple[ConfigInput, PreflightEvent]:
    """Make `max_steps` effective on a Gymnasium task, which would truncate at its own limit."""
    if not event.task:
        return config, event
    environment = config.environment
    requested_limit = config.budget.max_steps or 0
    options = dict(event.environment_options or {})
    task_limit = event.task.own_step_limit
    if not task_limit and STEP_LIMIT_OPTION in options:  # A 0.1.0 server shows it only thus.
        task_limit = event.task.step_limit
    if not 0 < task_limit < requested_limit:
        return config, event
    if isinstance(environment.spec, GymSpec) and STEP_LIMIT_OPTION not in environment.user_options:
        raised_limit = {STEP_LIMIT_OPTION: str(requested_limit)}
        config = config.replace_component(environment.pin_options(raised_limit))
        return config, replace(event, environment_options=options | raised_limit)
    receiver = "the environment -E" if STEP_LIMIT_OPTION in options else "gymnasium.make"
    raise OptionError(
        f"{environment.label} truncates its episodes at {task_limit:,} steps, so --max-steps "
        f"{requested_limit} would have no effect. Give {receiver} "
        f"{STEP_LIMIT_OPTION}={requested_limit}, or lower --max-steps."
    )
