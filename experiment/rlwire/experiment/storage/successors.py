"""Successors: a configuration's new results, kept beside the old until they can replace them.

Each has a directory with the layout of a results directory, and a `token` file that identifies
the work in it.
"""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlwire.experiment.storage.agent_files import AgentFiles
from rlwire.experiment.storage.directories import STAGING, Transaction, link_file, replace_file
from rlwire.experiment.storage.manifest import MANIFEST
from rlwire.experiment.storage.store import TableStore
from rlwire.experiment.storage.tables import ROW_TABLES, RUNS

_SUCCESSORS = f"{STAGING}/successors"
_RUN_FILE_PATTERNS = (
    "states/config-{config}/run-*.state",
    "states/config-{config}/run-*.normalization",
    "snapshots/config-{config}/run-*.snapshot",
    "transitions/config-{config}/run-*.npy",
)


@dataclass(frozen=True)
class Successor:
    """A request to execute all runs of a configuration again, beside its stored results.

    Attributes:
        token: Identifies the work, such as its budget and code. Earlier work with the same token
            is continued, and any other is discarded.
        resumes: Whether the runs start from the snapshots of the stored runs, where possible.
        verifies: Whether the runs must reproduce the stored complete episodes.
    """

    token: str
    resumes: bool
    verifies: bool


def get_successor_directory(root: Path, config: int) -> Path:
    """Return the directory of a configuration's successor."""
    return root / _SUCCESSORS / f"config-{config}"


def has_successor(root: Path, config: int, token: str) -> bool:
    """Return whether the configuration has a successor that `token` identifies."""
    path = get_successor_directory(root, config) / "token"
    return path.is_file() and path.read_bytes() == token.encode()


def prepare_successor_directories(
    root: Path, successors: Mapping[int, Successor], agent_files: AgentFiles
) -> None:
    """Create a directory for each of `successors` that has none, and discard all others."""
    for path in root.glob(f"{_SUCCESSORS}/config-*"):
        if not (number := path.name.removeprefix("config-")).isdecimal():
            continue
        config = int(number)
        if not (config in successors and has_successor(root, config, successors[config].token)):
            (path / "token").unlink(missing_ok=True)  # A half-deleted one must not be continued.
            for name in agent_files.list_successor_directories(config):
                agent_files.archive_directory(name)
            _remove_successor_directory(path)
    for config, successor in successors.items():
        if not has_successor(root, config, successor.token):
            token_path = get_successor_directory(root, config) / "token"
            replace_file(token_path, [successor.token.encode()], sync=False)


def promote_stores(
    store: TableStore,
    successor_stores: Mapping[int, TableStore],
    agent_files: AgentFiles,
    manifest_data: bytes,
) -> None:
    """Replace configurations' rows and files, and the manifest, in one transaction.

    Args:
        store: The results directory.
        successor_stores: The successor of each configuration to replace.
        agent_files: The agents' directories.
        manifest_data: The new contents of `experiment.json`.
    """
    root = store.root
    configs = list(successor_stores)
    transaction = Transaction()
    for table in (*ROW_TABLES, RUNS):
        file = store.files[table]
        replacements = [successor.files[table] for successor in successor_stores.values()]
        if any(candidate.path.exists() for candidate in (file, *replacements)):
            contents = file.generate_contents(
                lambda rows: ~np.isin(rows["config"], configs), replacements
            )
            replace_file(transaction.add_file(root, table.file_name), contents)
            store.back_up_table(table)
    for config, successor in successor_stores.items():
        new_names = _list_run_files(successor.root, config)
        for name in new_names:
            link_file(successor.root / name, transaction.add_file(root, name))
        transaction.removed += sorted(_list_run_files(root, config) - new_names)
        transaction.removed.append(f"{_SUCCESSORS}/config-{config}/token")
        transaction.renamed |= agent_files.plan_promotion(config)
    replace_file(transaction.add_file(root, MANIFEST), [manifest_data])
    transaction.commit(root)
    for successor in successor_stores.values():
        _remove_successor_directory(successor.root)
    _merge_run_states(store, successor_stores)


def _merge_run_states(store: TableStore, successor_stores: Mapping[int, TableStore]) -> None:
    """Make `store` describe its files after a promotion."""
    old_keys = store.finished.union(store.failed, *store.row_counts.values())
    replaced_keys = {(config, run) for config, run in old_keys if config in successor_stores}
    for keys in (store.finished, store.failed, store.damaged):
        keys.difference_update(replaced_keys)
    for key in replaced_keys:
        store.listed_counts.pop(key, None)
        for counts in store.row_counts.values():
            counts.pop(key, None)
    for successor in successor_stores.values():
        store.listed_counts |= successor.listed_counts
        store.finished |= successor.finished
        store.failed |= successor.failed
        store.damaged |= successor.damaged
        for table in ROW_TABLES:
            store.row_counts[table].update(successor.row_counts[table])


def _list_run_files(directory: Path, config: int) -> set[str]:
    """Return the relative paths of the files that rlwire wrote for a configuration's runs."""
    return {
        path.relative_to(directory).as_posix()
        for pattern in _RUN_FILE_PATTERNS
        for path in directory.glob(pattern.format(config=config))
        if path.stem.removeprefix("run-").isdecimal()
    }


def _remove_successor_directory(path: Path) -> None:
    shutil.rmtree(path)
    with suppress(OSError):  # Other successors may remain.
        path.parent.rmdir()
