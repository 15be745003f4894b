"""Helpers for tests that inspect processes."""

import psutil


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def list_descendant_pids(pid):
    return [descendant.pid for descendant in psutil.Process(pid).children(recursive=True)]
