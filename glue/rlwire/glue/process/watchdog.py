"""Terminates a process's children after that process has exited, even if it was killed.

This module runs as a script, so it imports nothing from rlwire. Its standard input is a pipe that
only the parent holds open. The line `+PID` registers a child, and `-PID` unregisters one.
"""

import os
import signal
import sys
from contextlib import suppress

import psutil

SECONDS_TO_EXIT = 2.0  # The grace period between SIGTERM and SIGKILL.


class ProcessTree:
    """A process and its descendants. Where process groups exist, the process leads one."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        # A psutil.Process detects that its id has been reused, and then sends no signal.
        self.members: list[psutil.Process] = []
        with suppress(psutil.Error):
            self.members.append(psutil.Process(pid))

    def terminate(self) -> None:
        """Ask the processes to exit, without waiting."""
        self._add_descendants()
        if not self._signal_group("SIGTERM"):
            for member in self.members:
                with suppress(psutil.Error):
                    member.terminate()

    def kill(self) -> None:
        """Kill the processes, including those that left the process group, without waiting."""
        self._add_descendants()
        self._signal_group("SIGKILL")
        for member in self.members:
            with suppress(psutil.Error):
                member.kill()

    def _add_descendants(self) -> None:
        """Record the descendants while they can still be found through their parents."""
        for leader in self.members[:1]:
            with suppress(psutil.Error):
                self.members += leader.children(recursive=True)

    def _signal_group(self, signal_name: str) -> bool:
        """Send a signal to the process group, and return whether it was delivered."""
        if not hasattr(os, "killpg"):
            return False
        is_leader_running = any(leader.is_running() for leader in self.members[:1])
        if not is_leader_running and psutil.pid_exists(self._pid):  # The id has been reused.
            return False
        try:
            os.killpg(self._pid, signal.Signals[signal_name])
        except OSError:
            return False
        return True


def end_process_trees(trees: list[ProcessTree]) -> None:
    """Terminate `trees`, and kill whatever is still running after the grace period."""
    for tree in trees:
        tree.terminate()
    psutil.wait_procs([member for tree in trees for member in tree.members], SECONDS_TO_EXIT)
    for tree in trees:
        tree.kill()


def _watch_parent() -> None:
    trees = {}
    for line in sys.stdin:
        if (pid := int(line)) > 0:
            trees[pid] = ProcessTree(pid)
        else:
            del trees[-pid]
    end_process_trees(list(trees.values()))


if __name__ == "__main__":
    _watch_parent()
