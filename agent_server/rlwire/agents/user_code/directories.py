"""Provides the directory that a user's agent receives as `folder`."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_SERVER_DIRECTORY = "rlwire-files"


@contextlib.contextmanager
def open_run_directory(
    path: str, served_run: int | None, was_used: Callable[[], bool]
) -> Iterator[Path]:
    """Yield the directory for one run's files, creating it if necessary.

    Args:
        path: The run's directory in the results. If it is empty, a new directory is used.
        served_run: The run's index, if a server holds the session. A server cannot reach its
            client's results, so it keeps the new directory. Otherwise that is temporary.
        was_used: Returns whether the session took a step. If not, a server removes the directory.
    """
    if path:
        Path(path).mkdir(parents=True, exist_ok=True)
        yield Path(path).absolute()
    elif served_run is None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
            yield Path(temporary_directory)
    else:
        parent = Path(_SERVER_DIRECTORY).absolute()
        parent.mkdir(exist_ok=True)
        directory = Path(tempfile.mkdtemp(prefix=f"run-{served_run}-", dir=parent))
        try:
            yield directory
        finally:
            if not was_used():
                shutil.rmtree(directory, ignore_errors=True)
                with contextlib.suppress(OSError):  # It may hold other runs' directories.
                    parent.rmdir()
