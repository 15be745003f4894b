"""Decides whether a run may be replayed, and on which executor."""

import functools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, override

from rlwire.analysis.report.replays import SAVE_AGENTS_HINT, RecordedRun, Replay
from rlwire.experiment.config.records import Config
from rlwire.experiment.connections.endpoints import LaunchOptions
from rlwire.experiment.connections.links import Connections
from rlwire.experiment.scheduling.executors import Executor, InlineExecutor
from rlwire.experiment.scheduling.process_executor import ProcessExecutor
from rlwire.experiment.storage.saved_spec import SavedSpec
from rlwire.experiment.storage.starting_states import StartingStates
from rlwire.experiment.storage.tables import get_state_path
from rlwire.experiment.trust import TrustPolicy, describe_risk
from rlwire.experiment.work_item import ResultEvent, WorkEvent, WorkItem
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Closeable
from rlwire.glue.loop.plan import Plan, PlannedRun
from rlwire.glue.user_code.payload import read_code_payload

_LARGE_RESULTS_BYTES = 100_000_000


class Replayer(Closeable):
    """Replays runs one after another in other processes, while the caller draws its figures.

    Args:
        launch: How to start or connect to components.
        trust: The value of `--trust`.
    """

    def __init__(self, launch: LaunchOptions, trust: bool) -> None:
        self._launch = launch
        self._trust = trust
        self._resources = ExitStack()
        self._thread = ThreadPoolExecutor(1)
        self._shared_executor = self._resources.enter_context(ProcessExecutor(launch))

    def start_replay(self, recorded: RecordedRun) -> Callable[[], Replay]:
        """Begin a replay, and return the function that waits for it.

        The agent is the saved one if there is one. Otherwise the run of a built-in agent is
        repeated from its seeds.
        """
        results = recorded.results
        item = _build_item(recorded)
        policy = TrustPolicy.for_directory(results.folder, results.manifest, self._trust)
        policy.check_components(item.components)
        if any(map(self._launch.runs_user_code, item.components)):
            executor = self._create_user_code_executor(item)
            return self._thread.submit(_replay_and_close, executor, item).result
        # If this process has Numba, importing it again would take longer than a replay. In a large
        # report, a second process would add much memory and save little time. But a server may
        # hold only one session, so a replay that needs one waits in the queue.
        prefers_inline = "numba" in sys.modules or _is_large(results.folder)
        if prefers_inline and not any(map(describe_risk, item.components)):
            return lambda: _replay_and_close(InlineExecutor(self._launch), item)
        return self._thread.submit(_replay_item, self._shared_executor, item).result

    @override
    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._resources.close()  # It closes the executors, which ends any running replay.
        self._thread.shutdown()

    def _create_user_code_executor(self, item: WorkItem) -> Executor:
        """Its working directory is temporary, in case the code writes files."""
        payload = read_code_payload(
            reference
            for component in item.components
            for reference in component.list_code_references()
        )
        directory = self._resources.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        executor = ProcessExecutor(replace(self._launch, code=payload), directory=directory)
        return self._resources.enter_context(executor)


def _is_large(directory: Path) -> bool:
    return sum(path.stat().st_size for path in directory.glob("*.csv")) > _LARGE_RESULTS_BYTES


def _build_item(recorded: RecordedRun) -> WorkItem:
    config = recorded.config
    agent = config.agent.to_local_component("agent")
    environment = config.environment.to_local_component("environment")
    is_saved = get_state_path(recorded.results.folder, config.config, recorded.run).is_file()
    planned_run = _plan_run(recorded, is_saved)
    is_frozen = isinstance(agent.spec, SavedSpec)
    steps = 0 if is_saved or is_frozen else recorded.steps
    if describe_risk(agent) and not is_frozen and (steps or planned_run.state is None):
        raise OptionError(f"only a built-in agent is retrained for a figure. {SAVE_AGENTS_HINT}")
    plan = Plan([planned_run], agent.options, environment.options, config.budget.to_loop_budget())
    operation = functools.partial(_run_operation, config, steps, recorded.total_reward)
    return WorkItem(operation, (agent,), environment, plan)


def _plan_run(recorded: RecordedRun, is_saved: bool) -> PlannedRun:
    """Return the run with its final agent if that `is_saved`, or else with its initial one."""
    results = recorded.results
    config = recorded.config
    manifest = results.manifest
    planned_run = manifest.seeds.plan_run(recorded.run)
    if is_saved:
        return replace(
            planned_run,
            state=results.state(recorded.run, config.config),
            normalization=results.read_normalization(recorded.run, config.config),
        )
    if config.dataset or manifest.settings.dataset:
        raise OptionError(f"offline learning is not repeated for a figure. {SAVE_AGENTS_HINT}")
    if not (source := config.load or manifest.settings.load):
        return planned_run
    states = StartingStates(source)
    metadata = config.to_metadata()
    loaded = states.match_config(config.to_input(), metadata, manifest, manifest.settings.runs)
    return states.add_state(planned_run, loaded.config)


def _run_operation(
    config: Config,
    steps: int,
    total_reward: float,
    connections: Connections,
    item: WorkItem,
    status_buffer: Any,
) -> Iterator[WorkEvent]:
    from rlwire.experiment.replay.operation import replay_run  # It imports Numba.

    return replay_run(config, steps, total_reward, connections, item)


def _replay_item(executor: Executor, item: WorkItem) -> Replay:
    replays: list[Replay] = [
        event.value for event in executor.execute_item(item) if isinstance(event, ResultEvent)
    ]
    return replays[0]


def _replay_and_close(executor: Executor, item: WorkItem) -> Replay:
    with executor:
        return _replay_item(executor, item)
