"""The one polling loop."""

import math
import time
from collections.abc import Callable

NOTICE_SECONDS = 10.0


def wait_until[Value](
    condition: Callable[[], Value],
    timeout: float = math.inf,
    *,
    interval: float = 0.05,
    on_slow: Callable[[], object] | None = None,
    slow_seconds: float = NOTICE_SECONDS,
) -> Value:
    """Call `condition` until it returns a true value or `timeout` seconds have passed.

    Args:
        condition: Called at least once. It may raise an exception to end the wait.
        timeout: The longest wait, in seconds.
        interval: The seconds to sleep between calls. Pass 0 if `condition` itself blocks.
        on_slow: Called once if the wait lasts `slow_seconds`, for example to print a notice.
        slow_seconds: The delay before `on_slow` is called.

    Returns:
        The last value of `condition`, which is false after a timeout.
    """
    start_time = time.monotonic()
    while not (value := condition()):
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds >= timeout:
            break
        if on_slow and elapsed_seconds >= slow_seconds:
            on_slow()
            on_slow = None
        time.sleep(min(interval, timeout - elapsed_seconds))
    return value
