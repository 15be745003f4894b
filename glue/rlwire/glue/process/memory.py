"""The memory of this machine, and of its processes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_machine_memory() -> int:
    """Return the bytes of physical memory, or the container's limit if that is lower."""
    limits = [int(psutil.virtual_memory().total)]
    for path in _CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def get_private_bytes(memory_info: Any) -> int:
    """Return the resident bytes in psutil's `memory_info`, excluding mapped files."""
    return int(memory_info.rss - getattr(memory_info, "shared", 0))
