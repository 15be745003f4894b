"""The latest snapshot of each run, with the number of rows that the run had at that point.

A file has three parts: a line with a digest of the rest and a signature of that digest, a line
of JSON with the counts, and the loop's data.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from rlwire.experiment.storage.directories import link_file, replace_file
from rlwire.experiment.storage.tables import RunKey, get_snapshot_path
from rlwire.glue import signing

_FILE_PATTERN = re.compile(r"config-(0|[1-9][0-9]*)/run-(0|[1-9][0-9]*)\.snapshot")


class StoredSnapshot(NamedTuple):
    """The loop's `data`, and the `counts` of rows in each table and of recorded transitions."""

    counts: dict[str, int]
    data: bytes


class SnapshotStore:
    """The snapshots in the results directory `root`.

    Attributes:
        accept_foreign: Whether to read snapshots that another user signed. They may hold pickles.
    """

    def __init__(self, root: Path) -> None:
        self.accept_foreign = False
        self._root = root
        self._config_directories: dict[int, Path] = {}
        self._keys = _find_snapshots(root)  # With this cache, a missing one costs no system call.

    def __contains__(self, key: RunKey) -> bool:
        return key in self._keys

    def list_runs(self) -> list[RunKey]:
        """Return the runs that have a snapshot file."""
        return list(self._keys)

    def redirect_configs(self, directories: dict[int, Path]) -> None:
        """Use the snapshots in `directories[config]` for each of those configurations."""
        self._config_directories |= directories
        keys = {(config, run) for config, run in self._keys if config not in directories}
        for directory in set(directories.values()):
            found = _find_snapshots(directory)
            keys |= {(config, run) for config, run in found if directories.get(config) == directory}
        self._keys = keys

    def hide_snapshot(self, key: RunKey) -> None:
        """Treat the run as having no snapshot, without deleting its file."""
        self._keys.discard(key)

    def inherit_snapshot(self, key: RunKey) -> None:
        """Copy the run's snapshot from `root` to the directory that it is redirected to."""
        link_file(get_snapshot_path(self._root, *key), self._get_path(key))
        self._keys.add(key)

    def write(self, key: RunKey, snapshot: StoredSnapshot) -> None:
        """Sign `snapshot`, and atomically replace the run's previous one."""
        counts = json.dumps(snapshot.counts).encode() + b"\n"
        digest = _compute_digest(key, counts, snapshot.data)
        header = b"%b %b\n" % (digest, signing.sign(digest).encode())
        # The digest detects damage from a power failure, so the run need not wait for fsync.
        replace_file(self._get_path(key), [header, counts, snapshot.data], sync=False)
        self._keys.add(key)

    def read(self, key: RunKey) -> StoredSnapshot | None:
        """Return the run's snapshot, or None if it is missing, damaged or untrusted."""
        if key not in self._keys:
            return None
        try:
            with self._get_path(key).open("rb") as file:
                header = file.readline()
                counts = file.readline()
                data = file.read()
            is_intact = header.startswith(_compute_digest(key, counts, data) + b" ")
            if is_intact and (self.accept_foreign or _has_valid_signature(header)):
                parsed = {name: int(count) for name, count in dict(json.loads(counts)).items()}
                return StoredSnapshot(parsed, data)
        except FileNotFoundError, ValueError, TypeError:
            pass
        return None

    def is_foreign(self, key: RunKey) -> bool:
        """Return whether another user's key signed the run's snapshot."""
        with self._get_path(key).open("rb") as file:
            header = file.readline(256)
        is_well_formed = re.fullmatch(rb"\w{64} \w{64}\n", header) is not None
        return is_well_formed and not _has_valid_signature(header)

    def remove(self, key: RunKey) -> None:
        """Delete the run's snapshot, if it has one."""
        if key in self._keys:
            self._get_path(key).unlink(missing_ok=True)
            self._keys.discard(key)

    def _get_path(self, key: RunKey) -> Path:
        config, run = key
        return get_snapshot_path(self._config_directories.get(config, self._root), config, run)


def _find_snapshots(directory: Path) -> set[RunKey]:
    paths = directory.glob("snapshots/*/*")
    matches = (_FILE_PATTERN.fullmatch(f"{path.parent.name}/{path.name}") for path in paths)
    return {(int(match[1]), int(match[2])) for match in matches if match}


def _compute_digest(key: RunKey, counts: bytes, data: bytes) -> bytes:
    digest = hashlib.sha256(b"%d %d %b" % (*key, counts))
    digest.update(data)
    return digest.hexdigest().encode()


def _has_valid_signature(header: bytes) -> bool:
    digest, _, signature = header.strip().partition(b" ")
    return signing.is_signed(digest, signature.decode(errors="replace"))
