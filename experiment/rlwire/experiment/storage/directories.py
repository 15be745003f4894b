"""Creates and locks a results directory, and changes its files atomically."""

import itertools
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from filelock import FileLock, Timeout
from pydantic import BaseModel, StringConstraints, ValidationError

from rlwire.experiment.storage.manifest import MANIFEST
from rlwire.glue.errors import OptionError, RlwireError
from rlwire.glue.waiting import wait_until

STAGING = "staging"

_TEMPORARY_SUFFIX = ".partial"
_LOCK_FILE = ".lock"
_RENAME_TIMEOUT_SECONDS = 5.0
_TRANSACTION_FILES = f"{STAGING}/transaction"
_TRANSACTION_RECORD = f"{STAGING}/transaction.json"

# The record may come from an untrusted directory, so it can name only rlwire's own paths.
_ManagedPath = Annotated[
    str,
    StringConstraints(
        pattern=r"^([a-z_]+\.csv|experiment\.json"
        r"|(states|snapshots|transitions|files)/config-\d+/run-\d+(\.[a-z0-9-]+)?"
        r"|staging/successors/config-\d+/token)$"
    ),
]


class DirectoryLostError(RlwireError):
    """The locked results directory was deleted, moved or replaced."""


@dataclass(frozen=True)
class LockedDirectory:
    """A results directory that this process has locked.

    Attributes:
        path: The absolute path at which it was locked, for messages and for other processes.
        root: The path to write through. On Linux it names an open descriptor of the directory, so
            it cannot refer to another directory that is later created at `path`.
        lock_status: Identifies the lock file. An open descriptor prevents reuse of its inode.
    """

    path: Path
    root: Path
    lock_status: os.stat_result

    def verify_identity(self) -> None:
        """Raise `DirectoryLostError` unless `path` still names the directory that was locked."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(os.stat(f"{self.path}/{_LOCK_FILE}"), self.lock_status):
                return
        raise DirectoryLostError(
            f"the results directory {self.path} was deleted, moved or replaced while the "
            "experiment was running, so the experiment has stopped. If it was deleted, its "
            "results are lost."
        )


class Transaction(BaseModel):
    """Changes to several files that take effect together, even if the process is killed.

    New files are first written at the paths from `add_file`. Writing this record commits them:
    from then on `resolve_committed_path` finds them, and `lock_directory` completes the changes.
    All paths are relative to the results directory.

    Attributes:
        written: The files to create or replace.
        removed: The files to delete.
        renamed: Maps each source to its destination, in the order in which they are renamed.
    """

    written: list[_ManagedPath] = []
    removed: list[_ManagedPath] = []
    renamed: dict[_ManagedPath, _ManagedPath] = {}

    def add_file(self, root: Path, relative_path: str) -> Path:
        """Return the path at which to write the new version of `relative_path`."""
        self.written.append(relative_path)
        path = root / _TRANSACTION_FILES / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        return path

    def commit(self, root: Path) -> None:
        """Record the changes in the directory `root`, and then apply them."""
        replace_file(root / _TRANSACTION_RECORD, [self.model_dump_json().encode()])
        complete_transaction(root)


def complete_transaction(root: Path) -> None:
    """Apply a committed transaction, or delete an uncommitted one. Every step is idempotent."""
    record_path = root / _TRANSACTION_RECORD
    if record_path.exists():
        try:
            transaction = Transaction.model_validate_json(record_path.read_bytes())
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise OptionError(f"{record_path.resolve()} is damaged: {cause}.") from None
        for name in transaction.removed:
            (root / name).unlink(missing_ok=True)
        for source, destination in transaction.renamed.items():
            if (root / source).exists() and not (root / destination).exists():
                rename_path(root / source, root / destination)
        for name in transaction.written:
            if (new_path := root / _TRANSACTION_FILES / name).exists():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                rename_path(new_path, root / name)
        record_path.unlink()
    shutil.rmtree(root / _TRANSACTION_FILES, ignore_errors=True)


def resolve_committed_path(root: Path, path: Path) -> Path:
    """Return where the committed version of `path`, a file in the directory `root`, is stored."""
    if (root / _TRANSACTION_RECORD).exists():
        new_path = root / _TRANSACTION_FILES / path.relative_to(root)
        if new_path.exists():
            return new_path
    return path


def require_unused_directory(path: Path) -> None:
    """Raise `OptionError` unless `path` is absent or is an empty directory."""
    if (path / MANIFEST).exists():
        raise OptionError(
            f"{path} already holds results. Choose another --out, or resume them: "
            f"rlwire resume {path} (with --study FILE to add an edited study's configurations)"
        )
    if path.exists() and not (
        path.is_dir()
        and all(entry.name.endswith((_TEMPORARY_SUFFIX, _LOCK_FILE)) for entry in path.iterdir())
    ):
        raise OptionError(f"{path} is not an empty directory. Choose another --out.")


def create_default_directory(title: str) -> Path:
    """Create a new directory under `results/`, named after the current time and `title`."""
    stem = time.strftime("%Y-%m-%d_%H%M%S_") + re.sub(r"[^\w.-]+", "-", title)[:60]
    Path("results").mkdir(exist_ok=True)
    path = Path("results", stem)
    suffixes = itertools.count(2)
    while True:
        with suppress(FileExistsError):
            path.mkdir()
            return path
        path = path.with_name(f"{stem}_{next(suffixes)}")


@contextmanager
def lock_directory(path: Path) -> Iterator[LockedDirectory]:
    """Lock the directory `path`, and complete any transaction that a kill interrupted.

    The operating system releases the lock when the process exits. The lock is on a file, because
    a network file system does not share a lock on a directory between machines.

    Raises:
        OptionError: If another process holds the lock.
    """
    absolute_path = path.absolute()
    lock = FileLock(absolute_path / _LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise OptionError(f"another controller is writing to {path}.") from None
    with ExitStack() as stack:
        stack.callback(lock.release)
        root = absolute_path
        if os.path.isdir("/proc/self/fd"):
            descriptor = os.open(absolute_path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            root = Path(f"/proc/self/fd/{descriptor}")
        lock_file = stack.enter_context((root / _LOCK_FILE).open("rb"))
        if (root / STAGING).is_symlink():
            raise OptionError(f"{path / STAGING} is a symbolic link, expected a directory.")
        complete_transaction(root)
        yield LockedDirectory(absolute_path, root, os.fstat(lock_file.fileno()))


def replace_file(path: Path, parts: Iterable[bytes], sync: bool = True) -> None:
    """Atomically replace `path` with the concatenation of `parts`.

    Args:
        path: The file to create or replace. Its parent directories are created.
        parts: The new contents.
        sync: Whether to call fsync before the rename.
    """
    temporary_path = path.with_name(path.name + _TEMPORARY_SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path.unlink(missing_ok=True)
    try:
        with temporary_path.open("xb") as file:
            file.writelines(parts)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        rename_path(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def rename_path(source: Path, destination: Path) -> None:
    """Rename `source` over `destination`, retrying after a `PermissionError`.

    Windows raises that error while a reader or a virus scanner has either file open.
    """

    def try_rename() -> bool:
        with suppress(PermissionError):
            source.replace(destination)
            return True
        return False

    if not wait_until(try_rename, _RENAME_TIMEOUT_SECONDS):
        source.replace(destination)


def link_file(source: Path, destination: Path) -> None:
    """Make `destination` a hard link to `source`, or a copy if the file system has no links."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.unlink(missing_ok=True)
    try:
        destination.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, destination)
