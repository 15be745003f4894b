"""Prepares a process whose only purpose is to run users' code."""

import logging
import mmap
import os
import signal
import sys
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from rlwire.glue.user_code.payload import CodePayload

_WARNING_SLOT_COUNT = 4096

_has_own_main = False


def prepare_process(payload: CodePayload, search_path: list[str]) -> None:
    """Install `payload`, set `sys.path` to `search_path`, and create an empty `__main__`."""
    global _has_own_main
    _has_own_main = True
    sys.modules["__main__"] = ModuleType("__main__")  # For `add_to_main`.
    sys.path[:] = search_path
    payload.install()
    _suppress_repeated_warnings()
    if hasattr(os, "register_at_fork"):  # SIGTERM ends a user's own forks in the usual way.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def get_search_path() -> list[str]:
    """Return `sys.path` in a form that is valid in any working directory."""
    return [str(os.path.abspath(entry)) for entry in sys.path]


def add_to_main(definitions: Iterable[Any]) -> None:
    """Add a script's or a notebook's classes and functions to `__main__`, for `pickle` to find."""
    if not _has_own_main:
        return
    for definition in definitions:
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], definition.__qualname__, definition)


def _suppress_repeated_warnings() -> None:
    """Show each warning once among this process and its forks, and not once in every run."""
    hashes = memoryview(mmap.mmap(-1, 8 * _WARNING_SLOT_COUNT)).cast("q")
    original_show = warnings.showwarning

    def record_if_new(text: str) -> bool:
        text_hash = hash(text)
        is_new = hashes[text_hash % _WARNING_SLOT_COUNT] != text_hash
        hashes[text_hash % _WARNING_SLOT_COUNT] = text_hash
        return is_new

    def show_new_warning(message: Any, category: Any, *location: Any, **keywords: Any) -> None:
        if record_if_new(repr((message, location))):
            original_show(message, category, *location, **keywords)

    warnings.showwarning = show_new_warning
    if logging.lastResort:
        logging.lastResort.addFilter(
            lambda record: record.name != "rlwire" or record_if_new(record.getMessage())
        )
