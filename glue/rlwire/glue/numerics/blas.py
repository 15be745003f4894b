"""Single-threaded BLAS, so that rounding does not depend on the number of cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import scipy.linalg  # noqa: F401  Imported first, so that the controller finds SciPy's BLAS too.
from threadpoolctl import ThreadpoolController

_controller = ThreadpoolController()
_lock = threading.Lock()
_active_limit = ExitStack()
_reference_count = 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, and lasts until its last user exits."""
    global _reference_count
    with _lock:
        if not _reference_count:
            _active_limit.enter_context(_controller.limit(limits=1, user_api="blas"))
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _active_limit.close()
