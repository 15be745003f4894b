"""The library versions and Git commits that an experiment records for its users' code."""

import importlib.metadata
import os
import re
import subprocess

from rlwire.glue.user_code.payload import CodePayload

_GIT_TIMEOUT_SECONDS = 10


def get_library_versions(payload: CodePayload) -> dict[str, str]:
    """Return the version of each installed distribution that the code in `payload` imports."""
    packages = {name for code in payload.codes.values() for name in code.libraries}
    if not packages:
        return {}
    # `packages_distributions` would examine every installed file, which can take seconds.
    pattern = re.compile(rf"^({'|'.join(map(re.escape, packages))})([/.]|$)", re.MULTILINE)
    names = {
        library.name
        for library in importlib.metadata.distributions()
        if pattern.search(library.read_text("top_level.txt") or library.read_text("RECORD") or "")
    }
    return {name: importlib.metadata.version(name) for name in sorted(names)}


def get_git_commits(payload: CodePayload) -> dict[str, str]:
    """Return the commit of each repository that holds code in `payload`, by root directory.

    A commit has the suffix `-dirty` if one of the code's files differs from it.
    """
    files_by_directory: dict[str, list[str]] = {}
    for code in payload.codes.values():
        for source in code.modules.values():
            files_by_directory.setdefault(os.path.dirname(source.path), []).append(source.path)
    commits: dict[str, str] = {}
    for directory, files in files_by_directory.items():
        try:
            root, commit = _run_git(directory, "rev-parse", "--show-toplevel", "HEAD").splitlines()
            if _run_git(directory, "status", "--porcelain", "--ignored", "--", *files):
                commits[root] = f"{commit}-dirty"
        except OSError, subprocess.SubprocessError:  # Git is missing, or this is no repository.
            continue
        commits.setdefault(root, commit)
    return commits


def _run_git(directory: str, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", directory, *arguments]
    result = subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=_GIT_TIMEOUT_SECONDS
    )
    return result.stdout
