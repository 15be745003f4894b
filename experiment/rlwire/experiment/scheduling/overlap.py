"""Keeps more runs in flight than there are cores, while they wait on a link or a simulator.

The number grows in stages. Each stage is measured before the next one starts, so that a limit of
the CPU, of memory or of a server is never exceeded by more than one stage.
"""

import glob
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from rlwire.glue.process.memory import get_machine_memory, get_private_bytes

_MAX_GROWTH_FACTOR = 4
_MIN_GROWTH_FACTOR = 1.2
_CPU_SHARE = 0.8
_MEMORY_SHARE = 0.5  # Of the free memory, for one stage.
_LOW_MEMORY_SHARE = 0.1  # With less than this fraction free, no further run overlaps.
# The fraction of its ideal speedup that a stage must reach before another one starts.
_MIN_EFFICIENCY = 0.25
_MIN_SAMPLE_SECONDS = 0.3
_MAX_SAMPLE_SECONDS = 5.0
_MIN_STEPS_PER_BATCH = 2
# Thread stacks and allocator arenas account for this much writable memory that is never used.
_UNUSED_RESERVATION_BYTES = 512 * 2**20
# GPUs, cameras and serial ports, whose capacity is unknown.
_DEVICE_PREFIXES = (
    "/dev/nvidia",
    "/dev/kfd",
    "/dev/dri",
    "/dev/video",
    "/dev/ttyUSB",
    "/dev/ttyACM",
)


class Usage(NamedTuple):
    """The resources that this process and its descendants have used, at one moment.

    Attributes:
        time: The monotonic time.
        cpu_seconds: Their total CPU time.
        idle_seconds: The total idle time of the machine's cores.
        memory_bytes: The memory that the descendants use or have allocated.
        free_bytes: The memory that is still available.
        uses_device: Whether a descendant has a GPU or another device open.
    """

    time: float
    cpu_seconds: float
    idle_seconds: float
    memory_bytes: int
    free_bytes: int
    uses_device: bool = False


class Load(NamedTuple):
    """The batches in flight.

    Attributes:
        batch_count: Their number.
        step_count: The training steps of the experiment so far.
        core_count: The cores that the workers can use.
        is_distant: Whether their steps are known to wait for a network.
    """

    batch_count: int
    step_count: int
    core_count: int
    is_distant: bool


def measure_usage() -> Usage:
    """Return the current usage of this process and its descendants."""
    process = psutil.Process()
    cpu_seconds = sum(process.cpu_times()[:4])  # With the children that have exited.
    memory_bytes = 0
    resident_bytes = 0
    uses_device = False
    for child in process.children(recursive=True):
        with suppress(psutil.Error, OSError):
            cpu_seconds += sum(child.cpu_times()[:4])
            memory = child.memory_info()
            resident_bytes += get_private_bytes(memory)
            # A replay buffer is allocated long before its pages are resident.
            allocated_bytes = getattr(memory, "data", 0) - _UNUSED_RESERVATION_BYTES
            memory_bytes += max(get_private_bytes(memory), allocated_bytes)
            paths = map(os.readlink, glob.glob(f"/proc/{child.pid}/fd/*"))
            uses_device |= any(path.startswith(_DEVICE_PREFIXES) for path in paths)
    available_bytes = min(psutil.virtual_memory().available, get_machine_memory() - resident_bytes)
    free_bytes = available_bytes - (memory_bytes - resident_bytes)
    idle_seconds = psutil.cpu_times().idle
    return Usage(time.monotonic(), cpu_seconds, idle_seconds, memory_bytes, free_bytes, uses_device)


class OverlapController:
    """Chooses how many batches of one agent and environment should be in flight.

    Args:
        measure: Returns the current usage.

    Attributes:
        limit: The chosen number. It has no effect if it is below the number of workers.
    """

    def __init__(self, measure: Callable[[], Usage] = measure_usage) -> None:
        self.limit = 0
        self._measure = measure
        self._start: tuple[Usage, int] | None = None  # The usage and the step count.
        self._sample_seconds = _MIN_SAMPLE_SECONDS
        self._previous_batch_count = 1
        self._previous_rate = 0.0

    def discard_sample(self) -> None:
        """Measure again from the next update, because the load is not steady."""
        self._start = None

    def update_limit(self, load: Load, now: float) -> None:
        """Change `limit` if `load` has been observed for long enough. `now` is monotonic."""
        if not self._start:
            self._start = self._measure(), load.step_count
            return
        start, start_step_count = self._start
        step_count = load.step_count - start_step_count
        if (
            now - start.time < self._sample_seconds
            or step_count < _MIN_STEPS_PER_BATCH * load.batch_count
        ):
            return
        end = self._measure()
        self._start = end, load.step_count
        rate = step_count / (end.time - start.time)
        affordable_count = _count_affordable_batches(start, end, load)
        if affordable_count >= _MIN_GROWTH_FACTOR * load.batch_count and self._has_scaled(
            load, rate
        ):
            self._previous_batch_count = load.batch_count
            self._previous_rate = rate
            self._sample_seconds = _MIN_SAMPLE_SECONDS
            self.limit = affordable_count
        else:
            self._sample_seconds = min(2 * self._sample_seconds, _MAX_SAMPLE_SECONDS)
            self.limit = min(self.limit, affordable_count)

    def _has_scaled(self, load: Load, rate: float) -> bool:
        """Return whether the last stage was worthwhile. It is not if a server is saturated."""
        ideal_gain = load.batch_count / self._previous_batch_count - 1
        return ideal_gain <= 0 or rate >= self._previous_rate * (1 + _MIN_EFFICIENCY * ideal_gain)


def _count_affordable_batches(start: Usage, end: Usage, load: Load) -> int:
    """Return how many batches the CPU and the memory allow in the next stage."""
    if end.uses_device or end.free_bytes < _LOW_MEMORY_SHARE * end.memory_bytes:
        return 0
    seconds = end.time - start.time
    used_cores = max((end.cpu_seconds - start.cpu_seconds) / seconds, 1e-3)
    available_cores = float(load.core_count)
    if not load.is_distant:  # Runs may be waiting for a core that another program uses.
        idle_cores = (end.idle_seconds - start.idle_seconds) / seconds
        available_cores = min(available_cores, used_cores + idle_cores)
    cpu_factor = _CPU_SHARE * available_cores / used_cores
    memory_factor = 1 + _MEMORY_SHARE * end.free_bytes / max(end.memory_bytes, 1)
    return math.floor(load.batch_count * min(cpu_factor, memory_factor, _MAX_GROWTH_FACTOR))
