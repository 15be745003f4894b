"""The pending runs, handed out in batches to whichever worker asks."""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlwire.experiment.config.inputs import ConfigInput
from rlwire.experiment.config.specs import Spec
from rlwire.experiment.scheduling.sizing import CostModel
from rlwire.glue.interfaces import Role


class Replica(NamedTuple):
    """One of the specs of a component."""

    role: Role
    spec: Spec


GetCapacity = Callable[[Replica], float]  # The number of batches that a replica takes at once.


def list_replicas(config: ConfigInput) -> list[list[Replica]]:
    """Return the replicas of each of the configuration's components."""
    return [
        [Replica(component.role, spec) for spec in component.specs]
        for component in config.components
    ]


class ConfigQueue:
    """The pending runs of one configuration.

    Attributes:
        retried_batches: Batches that failed, which are handed out before any other.
        is_abandoned: Whether the remaining runs are not to be tried.
        max_snapshot_seconds: Limits the interval between snapshots, once a connection was lost.
        pair_key: Equal for configurations that differ only in their options.
    """

    def __init__(self, config: ConfigInput, cost: CostModel, runs: Sequence[int]) -> None:
        self.config = config
        self.cost = cost
        self.runs = runs
        self.replicas = list_replicas(config)
        self.retried_batches: deque[list[int]] = deque()
        self.is_abandoned = False
        self.max_snapshot_seconds = math.inf
        self.pair_key: Hashable = tuple(component.specs for component in config.components)
        self._waiting_runs = deque(runs)
        self._planned_batch_count = math.ceil(len(runs) / cost.choose_lane_count())

    @property
    def batch_count(self) -> int:
        """The number of batches that are waiting."""
        if self.is_abandoned:
            return 0
        new_batch_count = min(max(self._planned_batch_count, 1), len(self._waiting_runs))
        return len(self.retried_batches) + new_batch_count

    def get_max_concurrency(self, get_capacity: GetCapacity) -> float:
        """Return how many of its batches the replicas of all components can take at once."""
        return min(sum(map(get_capacity, replicas)) for replicas in self.replicas)

    def split_evenly(self, worker_count: int) -> None:
        """Round the number of batches up to a multiple of `worker_count`."""
        self._planned_batch_count += -self._planned_batch_count % worker_count

    def take_batch(self) -> list[int]:
        """Remove and return the runs of the next batch."""
        if self.retried_batches:
            return self.retried_batches.popleft()
        waiting_count = len(self._waiting_runs)
        min_batch_count = math.ceil(waiting_count / self.cost.choose_lane_count())
        batch_count = max(self._planned_batch_count, min_batch_count)
        self._planned_batch_count = batch_count - 1
        return [self._waiting_runs.popleft() for _ in range(math.ceil(waiting_count / batch_count))]


@dataclass(frozen=True)
class Batch:
    """Runs that one worker has taken from the queue.

    Attributes:
        source: The queue of their configuration.
        runs: Their indices.
        replicas: The replica of each component that they use.
        is_exclusive: Whether no other batch runs at the same time.
        worker_index: The worker.
    """

    source: ConfigQueue
    runs: list[int]
    replicas: list[Replica]
    is_exclusive: bool = False
    worker_index: int = 0


class RunQueue:
    """All pending runs, shared by the workers' threads.

    Args:
        config_queues: The configurations, in the order in which they are run.
        get_capacity: Returns a replica's capacity, which may change over time.

    Attributes:
        lost_replicas: Replicas that could not be reached, which are chosen last.
        is_serial: Whether only one batch may run at a time.
        worker_limit: The most batches in flight, unless they overlap.
        overlap_limits: By `ConfigQueue.pair_key`, a higher limit for batches that mostly wait.
        done: Set once all batches have ended, or on `cancel`.
    """

    def __init__(self, config_queues: Iterable[ConfigQueue], get_capacity: GetCapacity) -> None:
        self._config_queues = deque(config_queues)
        self._get_capacity = get_capacity
        self._active_count = 0
        self._active_sources: Counter[ConfigQueue] = Counter()
        self._max_active_count = math.inf
        self._loads: Counter[Replica] = Counter()
        self._condition = threading.Condition()
        self.lost_replicas: set[Replica] = set()
        self.is_serial = False
        self.worker_limit = math.inf
        self.overlap_limits: dict[Hashable, int] = {}
        self.done = threading.Event()

    @property
    def active_count(self) -> int:
        """The number of batches in flight."""
        return self._active_count

    def list_active_sources(self) -> list[ConfigQueue]:
        """Return the configurations that have a batch in flight."""
        with self._condition:
            return list(self._active_sources)

    def reduce_concurrency(self) -> None:
        """From here on, keep one batch fewer in flight than there is at present."""
        with self._condition:
            self._max_active_count = max(min(self._max_active_count, self._active_count) - 1, 1)

    def count_usable_workers(self, limit: int) -> int:
        """Return how many workers could be busy now, up to `limit`."""
        with self._condition:
            self._condition.notify_all()  # Capacities may have grown.
            batch_count = self._active_count
            concurrency = float(self._active_count)
            for source in self._config_queues:
                if source.batch_count:
                    batch_count += source.batch_count
                    concurrency = max(concurrency, source.get_max_concurrency(self._get_capacity))
                if min(batch_count, concurrency) >= limit:
                    break
            concurrency = min(concurrency, self._max_active_count)
            return int(min(batch_count, concurrency, 1 if self.is_serial else limit))

    def peek_batch(self, worker_index: int) -> Batch | None:
        """Return the batch that a worker is likely to take next, without its runs."""
        with self._condition:
            for source in self._config_queues:
                if source.batch_count:
                    replicas = self._choose_replicas(source, worker_index)
                    return Batch(source, [], replicas, worker_index=worker_index)
            return None

    def take_batch(self, worker_index: int) -> Batch | None:
        """Return the next batch, or None. It blocks while others run, since they may be retried."""
        with self._condition:
            while not self._update_done():
                if batch := self._try_take_batch(worker_index):
                    return batch
                self._condition.wait()
            return None

    def release_batch(self, batch: Batch, retried_batches: Sequence[list[int]] = ()) -> None:
        """Mark `batch` as ended, and put `retried_batches` at the front of the queue."""
        with self._condition:
            self._active_count -= 1
            self._active_sources -= Counter([batch.source])
            self._loads.subtract(batch.replicas)
            if retried_batches:
                batch.source.retried_batches.extendleft(reversed(retried_batches))
                if batch.source not in self._config_queues:
                    self._config_queues.appendleft(batch.source)
            self._update_done()
            self._condition.notify_all()

    def add_load(self, replicas: Sequence[Replica], change: int) -> None:
        """Change the load of `replicas`. Extra load keeps workers off one that may be down."""
        with self._condition:
            for replica in replicas:
                self._loads[replica] += change
            self._condition.notify_all()

    def cancel(self) -> None:
        """Hand out no more batches."""
        with self._condition:
            self.done.set()
            self._condition.notify_all()

    def _try_take_batch(self, worker_index: int) -> Batch | None:
        if self._active_count >= (1 if self.is_serial else self._max_active_count):
            return None
        for source in self._config_queues:
            if self._active_count >= self._get_batch_limit(source):
                continue
            replicas = self._choose_replicas(source, worker_index)
            if source.batch_count and not any(map(self._is_full, replicas)):
                self._active_count += 1
                self._active_sources[source] += 1
                self._loads.update(replicas)
                return Batch(source, source.take_batch(), replicas, self.is_serial, worker_index)
        return None

    def _get_batch_limit(self, source: ConfigQueue) -> float:
        overlap_limit = min(self.overlap_limits.get(source.pair_key, 0), source.cost.max_overlap)
        return max(self.worker_limit, overlap_limit)

    def _update_done(self) -> bool:
        while self._config_queues and not self._config_queues[0].batch_count:
            self._config_queues.popleft()
        if not (self._config_queues or self._active_count):
            self.done.set()
        return self.done.is_set()

    def _is_full(self, replica: Replica) -> bool:
        return self._loads[replica] >= self._get_capacity(replica)

    def _choose_replicas(self, source: ConfigQueue, worker_index: int) -> list[Replica]:
        """Return the least loaded. Ties depend on the worker, so that it keeps its connection."""

        def rank_replica(replica: Replica) -> tuple[bool, bool, int]:
            return replica in self.lost_replicas, self._is_full(replica), self._loads[replica]

        chosen_replicas = []
        for replicas in source.replicas:
            offset = worker_index % len(replicas)
            chosen_replicas.append(min(replicas[offset:] + replicas[:offset], key=rank_replica))
        return chosen_replicas
