"""What follows a failed attempt."""

from pathlib import Path

import pytest

from rlwire.experiment.metadata import ComponentChangedError
from rlwire.experiment.scheduling.retries import Attempt, Retry, decide_retry
from rlwire.glue.errors import (
    LimitError,
    OptionError,
    PeerLostError,
    RepeatedLossError,
    UserCodeError,
)

LOST = PeerLostError("lost")
RAISED = UserCodeError("raised")
CONNECTED = {"is_connected": True}
OPENED = {"is_connected": True, "is_opened": True}
EXTERNAL = OPENED | {"has_external_peer": True}
CONCURRENT = {"is_connected": True, "has_other_workers": True}

FLAKY_SOURCE = """
import os, time
from support.cases import Walk

class Env(Walk):
    limit = 5

    def __init__(self):
        if os.path.exists("stepped") and not os.path.exists("failed"):
            open("failed", "w").close()
            raise ConnectionError("the licence server is busy")

    def step(self, action):
        open("stepped", "w").close()
        time.sleep(0.01)
        return super().step(action)
"""


@pytest.mark.parametrize(
    ("error", "facts", "expected"),
    [
        (RAISED, OPENED | {"unfinished_count": 0}, Retry.IGNORE),
        (LOST, {"is_unreachable": True, "has_other_replicas": True}, Retry.USE_OTHER_REPLICA),
        (LOST, {"is_unreachable": True}, Retry.FAIL_CONFIG),
        (LOST, OPENED | {"reconnect_count": 2}, Retry.RECONNECT),
        (LOST, OPENED | {"reconnect_count": 3}, Retry.FAIL_RUN),
        (LOST, EXTERNAL | {"reconnect_count": 19}, Retry.RECONNECT),
        (LOST, EXTERNAL | {"reconnect_count": 20}, Retry.POSTPONE_RUN),
        (RepeatedLossError("lost"), EXTERNAL, Retry.POSTPONE_RUN),
        (RepeatedLossError("exited"), OPENED, Retry.FAIL_RUN),
        (LOST, EXTERNAL | {"is_unreachable": True}, Retry.FAIL_CONFIG),
        (LimitError("full"), CONNECTED | {"has_other_batches": True}, Retry.REDUCE_CONCURRENCY),
        (LimitError("too large"), CONNECTED, Retry.FAIL_RUN),
        (RAISED, CONCURRENT | {"is_overlapping": True}, Retry.REDUCE_CONCURRENCY),
        (ComponentChangedError("agent", "edited"), OPENED, Retry.FAIL_CONFIG),
        (OptionError("bad"), CONNECTED | {"has_snapshots": True}, Retry.RESTART_FROM_SEED),
        (OptionError("bad"), OPENED | {"has_snapshots": True}, Retry.FAIL_RUN),
        (RAISED, OPENED | {"unfinished_count": 2}, Retry.SPLIT),
        (RAISED, CONNECTED, Retry.FAIL_RUN),
        (RAISED, CONCURRENT, Retry.REOPEN),
        (RAISED, CONCURRENT | {"reopen_count": 1}, Retry.REOPEN_EXCLUSIVELY),
        (RAISED, CONCURRENT | {"reopen_count": 1, "is_exclusive": True}, Retry.FAIL_RUN),
    ],
)
def test_decide_retry_returns_expected_action(error, facts, expected):
    assert decide_retry(error, Attempt(**facts)) is expected


@pytest.mark.slow
def test_transient_constructor_error_keeps_runs_parallel(run, caplog):
    Path("flaky.py").write_text(FLAKY_SOURCE)
    results = run("random", "flaky.py:Env", runs=20, episodes=2, workers=2)
    assert Path("failed").exists()
    assert results.runs["outcome"].tolist() == ["finished"] * 20
    assert "one instance" not in caplog.text
