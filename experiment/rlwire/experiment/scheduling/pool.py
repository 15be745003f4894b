"""Chooses which kind of executor an experiment gets, and how many."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import override

from rlwire.experiment.config.components import list_members
from rlwire.experiment.config.inputs import ConfigInput
from rlwire.experiment.config.specs import ProgramSpec, Spec
from rlwire.experiment.config.validation import ExecutionOptions, Settings
from rlwire.experiment.connections.endpoints import LaunchOptions
from rlwire.experiment.connections.inbound import InboundConnections
from rlwire.experiment.scheduling import WORKER_MODULE
from rlwire.experiment.scheduling.capacities import Capacities
from rlwire.experiment.scheduling.dask_executor import DaskCluster, DaskExecutor
from rlwire.experiment.scheduling.executors import Executor, InlineExecutor
from rlwire.experiment.scheduling.process_executor import ProcessExecutor
from rlwire.experiment.scheduling.queue import ConfigQueue, Replica, RunQueue
from rlwire.experiment.work_item import PreflightEvent
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Closeable
from rlwire.glue.process.child import count_cores
from rlwire.glue.process.warm_interpreter import open_warm_runner
from rlwire.glue.user_code.payload import CodePayload

# Starting more workers pays only for an experiment that takes longer than this.
_LONG_EXPERIMENT_SECONDS = 2.0
_MIN_DASK_WORKER_COUNT = 8  # For a cluster that has no workers yet, and may be growing.
_SUGGESTION_SECONDS = 10.0
# A worker that uses less than this fraction of a core mostly waits for other processes.
_IDLE_CPU_FRACTION = 0.2
_CPU_SAMPLE_SECONDS = 0.15

_log = logging.getLogger("rlwire")


class ExecutorPool(Closeable):
    """Owns an experiment's executors, and the programs and the Dask cluster that they share.

    Attributes:
        launch: How the executors start or connect to components.
        is_inline: Whether all runs execute in the calling thread.
        needs_warm_up: Whether a new executor should connect before it takes a batch.
        local_executor: Runs the preflights.
        first_executor: Runs the first batch. It is `local_executor`, except on Dask.
    """

    def __init__(
        self,
        configs: Sequence[ConfigInput],
        settings: Settings,
        execution: ExecutionOptions,
        payload: CodePayload,
    ) -> None:
        self._configs = configs
        self._execution = execution
        self._replicas = {
            Replica(member.role, spec)
            for config in configs
            for member in list_members(config.components)
            for spec in member.specs
        }
        self._programs = {
            replica: replica.spec.to_program(replica.role)
            for replica in self._replicas
            if isinstance(replica.spec, ProgramSpec)
        }
        self.is_inline = execution.is_inline
        if not self.is_inline:
            payload.require_picklable()
        launch = LaunchOptions(
            execution.read_client_options(), execution.spawn, execution.link, code=payload
        )
        with ExitStack() as resources:
            self._cluster = None
            if execution.dask:
                self._require_no_inbound_programs()
                self._cluster = resources.enter_context(DaskCluster(execution.dask, launch))
            # Dask workers start their own programs, and so does the preflight.
            shared_programs = () if execution.dask else self._programs.values()
            inbound = resources.enter_context(
                InboundConnections(shared_programs, launch.client_options)
            )
            self.launch = replace(launch, broker=inbound.address)
            self._runner = resources.enter_context(open_warm_runner(WORKER_MODULE))
            self._resources = resources.pop_all()
        self._capacities = Capacities(inbound, settings, bool(execution.workers))
        self.get_capacity = self._capacities.get_capacity
        self._runs_user_code = any(map(self.has_user_code, configs))
        self._executors: list[Executor] = []
        self.local_executor = self.first_executor = self.create_local_executor()
        self.needs_warm_up = not self._cluster
        self._do_servers_run_loops = True
        self._worker_limit = 1
        self._core_count = 1
        self._single_server = ""
        self._start_time = 0.0
        self._scale_up_time = 0.0
        self._cpu_sample: tuple[float, float] | None = None
        self._uses_threads: bool | None = None  # For further workers. None until it is known.

    def has_user_code(self, config: ConfigInput) -> bool:
        """Return whether `config` runs user code in an executor, and not in a server."""
        return any(map(self.launch.runs_user_code, config.components))

    def start_processes(self) -> bool:
        """Start the processes that the preflights need, and return whether there are any."""
        if isinstance(self.local_executor, ProcessExecutor):
            self._runner.start()
            return True
        if not (isinstance(self.local_executor, InlineExecutor) and self.launch.spawn):
            return False
        for config in self._configs[:1]:
            for component in config.components:
                if component.spec.is_python:
                    self.local_executor.connections.get_endpoint(component)
        return True

    def create_local_executor(self) -> Executor:
        """Return a new executor on this machine, which isolates user code if there is any."""
        return self._create_executor(needs_process=self._runs_user_code and not self.is_inline)

    def record_capacity(self, specs: Sequence[Spec], event: PreflightEvent) -> None:
        """Record what a preflight showed of `specs`: an agent's, and then an environment's."""
        self._do_servers_run_loops &= event.connected.link in ("direct", "hosted")
        self._capacities.record_preflight(specs, event)

    def get_max_concurrency(self, queue: ConfigQueue) -> int:
        """Return how many workers can be busy with this configuration at once."""
        return int(min(self._worker_limit, queue.get_max_concurrency(self.get_capacity)))

    def plan_workers(self, queues: Sequence[ConfigQueue]) -> None:
        """Choose the number of workers, and split the runs so that each worker has a batch."""
        execution = self._execution
        replica_count = max(len(replicas) for queue in queues for replicas in queue.replicas)
        if self._cluster:
            available_count = self._cluster.count_threads() or _MIN_DASK_WORKER_COUNT
        else:
            self._core_count = count_cores()
            available_count = max(self._core_count, replica_count)
        self._single_server = self._find_single_server()
        # A server that is started only once belongs to the one executor that started it.
        is_serial = self.is_inline or self._single_server
        self._worker_limit = 1 if is_serial else execution.workers or available_count

        is_requested = bool(
            execution.workers or self._cluster or replica_count > 1 or self._list_lines_ports()
        )
        total_seconds = sum(queue.cost.estimate_seconds(len(queue.runs)) for queue in queues)
        is_parallel = is_requested or total_seconds > _LONG_EXPERIMENT_SECONDS
        if is_parallel and len(queues) < 4 * self._worker_limit:
            for queue in queues:
                if is_requested or queue.cost.benefits_from_splitting(len(queue.runs)):
                    queue.split_evenly(self.get_max_concurrency(queue))
        self._start_time = time.monotonic()
        self._scale_up_time = self._start_time + (0 if is_parallel else _LONG_EXPERIMENT_SECONDS)

        if self._cluster:
            self.local_executor.close()
            self.first_executor = DaskExecutor(self._cluster)
        elif self._runs_user_code or self._do_servers_run_loops:
            # If a server runs the loop, a worker only waits for events, which a thread can do.
            self._uses_threads = not self._runs_user_code
        elif not (replica_count > 1 or self._programs or any(q.cost.is_distant for q in queues)):
            self._uses_threads = False

    def get_target_worker_count(self, step_count: int) -> int:
        """Return how many workers there should be now, after `step_count` steps."""
        if self._cluster:
            thread_count = self._cluster.wait_for_threads()
            return self._execution.workers or max(self._worker_limit, thread_count)
        if self._uses_threads is None:
            self._sample_cpu_usage(step_count)
        if self._uses_threads is None or time.monotonic() < self._scale_up_time:
            return 1
        if self._execution.workers or self._single_server:
            return self._worker_limit
        connected_count = sum(map(self.get_capacity, self._list_lines_ports()))
        return max(self._worker_limit, int(connected_count))

    def count_overlap_cores(self) -> int:
        """Return the cores that overlapping runs can use, or 0 if they may not overlap yet."""
        is_fixed = self._execution.workers or self._cluster or self._capacities.single_servers
        if is_fixed or self._uses_threads is None or time.monotonic() < self._scale_up_time:
            return 0
        return 1 if self._uses_threads else self._core_count

    def add_executor(self, overlaps: bool) -> Executor:
        """Return the executor for one more worker. One that `overlaps` has no core of its own."""
        if self._cluster:
            return DaskExecutor(self._cluster)
        if overlaps and isinstance(lender := self.first_executor, ProcessExecutor):
            self._executors.append(ProcessExecutor(self.launch, self._runner, lender=lender))
            return self._executors[-1]
        return self._create_executor(needs_process=not self._uses_threads)

    def suggest_more_workers(self, queue: RunQueue) -> None:
        """Tell the user, once, if a server that is started only once is the bottleneck."""
        if self._single_server and time.monotonic() > self._start_time + _SUGGESTION_SECONDS:
            if count_cores() > 1 and queue.peek_batch(0):
                _log.warning(
                    "%s holds one run at a time, so one instance executes them all. If several "
                    "may run at once, --workers N starts N.",
                    self._single_server,
                )
            self._single_server = ""

    def stop(self) -> None:
        """Let the executors begin to exit."""
        for executor in self._executors:
            executor.stop()

    @override
    def close(self) -> None:
        with self._resources:  # It closes the others too, if Ctrl-C ends the wait for one.
            for executor in self._executors:
                self._resources.push(executor)
            self.stop()

    def _create_executor(self, needs_process: bool) -> Executor:
        executor: Executor
        if needs_process:
            executor = ProcessExecutor(self.launch, self._runner)
        else:
            executor = InlineExecutor(self.launch)
        self._executors.append(executor)
        return executor

    def _require_no_inbound_programs(self) -> None:
        for replica in self._programs:
            if replica.spec.is_started_by_user:
                raise OptionError(
                    f"{replica.spec.text} takes inbound connections, so it cannot be used with "
                    "--dask. Serve it first, with rlwire agent or rlwire env."
                )

    def _find_single_server(self) -> str:
        """Return the label of a component whose only instance holds one session, or ""."""
        for config in self._configs:
            for component in config.components:
                replica = Replica(component.role, component.spec)
                if replica in self._capacities.single_servers and not component.replicas:
                    return component.label
        return ""

    def _list_lines_ports(self) -> list[Replica]:
        return [replica for replica, program in self._programs.items() if program.kind == "lines"]

    def _sample_cpu_usage(self, step_count: int) -> None:
        """Threads start at once, and are as fast as processes if the other programs are slow."""
        wall_time = time.monotonic()
        cpu_time = time.process_time()
        if self._cpu_sample is None:
            if step_count or wall_time > self._start_time + _LONG_EXPERIMENT_SECONDS:
                self._cpu_sample = wall_time, cpu_time
            return
        first_wall_time, first_cpu_time = self._cpu_sample
        if (elapsed_seconds := wall_time - first_wall_time) >= _CPU_SAMPLE_SECONDS:
            self._uses_threads = cpu_time - first_cpu_time < _IDLE_CPU_FRACTION * elapsed_seconds
