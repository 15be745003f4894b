"""The directories under `files/` in which users' code writes. They are renamed, never deleted.

A run that starts from its seed gets an empty directory, so that it can neither load nor overwrite
the checkpoints of an earlier attempt. Those are archived as `run-R.attempt-N`.
"""

import itertools
import logging
from pathlib import Path

from rlwire.experiment.storage.directories import LockedDirectory, rename_path
from rlwire.experiment.storage.tables import RunKey

SUCCESSOR_SUFFIX = ".successor"
REPAIR_SUFFIX = ".repair"

_log = logging.getLogger("rlwire")


class AgentFiles:
    """Archives and renames the agents' directories in a locked results directory."""

    def __init__(self, directory: LockedDirectory) -> None:
        self._directory = directory
        self._has_logged_archive = False

    def exists(self) -> bool:
        """Return whether any run has a directory."""
        return (self._directory.root / "files").exists()

    def archive_directory(self, name: str) -> None:
        """Rename the directory `name`, which is relative to the results, unless it is empty."""
        path = self._directory.root / name
        if not (path.is_dir() and any(path.iterdir())):
            return
        archive_name = self._find_archive_name(name)
        rename_path(path, self._directory.root / archive_name)
        if not self._has_logged_archive:
            self._has_logged_archive = True
            _log.warning(
                "A run that restarts from its seed gets an empty directory. The files of its "
                "earlier attempt are kept, for example in %s.",
                self._directory.path / archive_name,
            )

    def list_successor_directories(self, config: int) -> list[str]:
        """Return the relative paths of the directories of a configuration's successor runs."""
        root = self._directory.root
        paths = root.glob(f"files/config-{config}/run-*{SUCCESSOR_SUFFIX}")
        return [path.relative_to(root).as_posix() for path in paths]

    def plan_promotion(self, config: int) -> dict[str, str]:
        """Return the renames that archive the runs' directories and put their successors' there."""
        renames = {}
        for successor_name in self.list_successor_directories(config):
            name = successor_name.removesuffix(SUCCESSOR_SUFFIX)
            if (self._directory.root / name).exists():
                renames[name] = self._find_archive_name(name)
            renames[successor_name] = name
        return renames

    def _find_archive_name(self, name: str) -> str:
        stem = Path(name).with_suffix("").as_posix()
        candidates = (f"{stem}.attempt-{number}" for number in itertools.count(1))
        return next(name for name in candidates if not (self._directory.root / name).exists())


def format_directory_name(key: RunKey, suffix: str = "") -> str:
    """Return the path of a run's directory, relative to the results directory."""
    config, run = key
    return f"files/config-{config}/run-{run}{suffix}"
