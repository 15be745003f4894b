"""`rlwire check` passes valid servers, and names the rule that each faulty one violates."""

import numpy as np
import pytest
from conformance.faulty import Bandit, Corridor, filter_by_status, run_check, serve_service
from scipy import stats

from rlwire.conformance.common_rules import check_closing
from rlwire.conformance.context import CheckContext
from rlwire.conformance.environment_rules import compute_trend_p_value
from rlwire.conformance.noise_tasks import create_noise_tasks
from rlwire.conformance.rollouts import CheckSetup, Participant
from rlwire.glue.errors import ProtocolError
from rlwire.glue.protocol.remote import RemoteAgentFactory
from rlwire.glue.transport.address import Address, ClientOptions
from support import ROOT, get_error_line, run_cli

# The service, its fault, the rule that must fail, and a fragment of the error.
FAULTS = [
    (Corridor, "changing-instance-id", "description", "another instance id"),
    (Corridor, "discount-in-percent", "open", "the discount 99.0, expected 0 to 1"),
    (Corridor, "float32", "steps", "32 bytes of observation, but 8 float64 values take 64"),
    (Corridor, "zero-based-kinds", "steps", "step kind 0 in lane 0, but kinds go from 1"),
    (Corridor, "nan-observations", "steps", "observation[0] = nan"),
    (Corridor, "accepts-any-option", "options", "accepted no_such_option=1"),
    (Corridor, "omits-options", "options", "received the option level, but its effective options"),
    (Corridor, "ignores-seed-zero", "seeds", "in a second run with the seed 0,"),
    (Corridor, "lanes-share-rng", "lanes", "which the same seed gave in a single lane"),
    (Corridor, "ignores-lane-numbers", "lanes", "look it up by its number in `lanes`"),
    (Corridor, "column-major", "lanes", "observation at step 0 was [0.0, 0.0] instead of"),
    (Corridor, "overstates-lanes", "capacity", "claims 16 lanes, but rejected 16"),
    (Corridor, "sessions-share-rng", "sessions", "while a second session was open"),
    (Corridor, "single-session", "sessions", "claims 4 sessions, but a second one"),
    (Corridor, "reward-on-reset", "rewards", "the reward -1 on a reset"),
    (
        Corridor,
        "narrow-reward-range",
        "rewards",
        "from -1 to -1, but its task declares -0.5 to inf",
    ),
    (Corridor, "false-continuing-claim", "episodes", "but its task is continuing"),
    (Corridor, "RGBA", "frame", "24 bytes of pixels, but 18 uint8 values take 18"),
    (Corridor, "frame-uses-rng", "frame", "after rendering a frame"),
    (Corridor, "model-not-normalized", "model", "action 1 in state 0 sum to 0.95, expected 1"),
    (Corridor, "model-swaps-actions", "model", "which has probability 0 in the model"),
    (Corridor, "fixed-exploring-start", "starts", "25 episodes with the same observation"),
    (Corridor, "false-message-claim", "message", "it does not implement message"),
    (Corridor, "extra-response", "closing", "a response without a request"),
    (Corridor, "big-endian-rewards", "steps", "big-endian"),
    (Corridor, "empty-masks", "steps", "an action mask that allows nothing"),
    (Corridor, "reward-drift", "stationary", "over 20 episodes the mean of the reward drifted"),
    (Corridor, "snapshot-omits-rng", "snapshots", "the observation at step"),
    (Corridor, "accepts-any-snapshot", "snapshots", "accepted b'not a snapshot' as a snapshot"),
    (Bandit, "snapshot-omits-rng", "snapshots", "the action at step"),
    (Bandit, "repeats-metrics", "metrics", "gave 'reward' again"),
    (Bandit, "rejects-all-tasks", "open", "the task is unsupported"),
    (Bandit, "one-based-actions", "steps", "Choices are numbered from zero"),
    (Bandit, "int64-actions", "steps", "32 bytes of action, but 4 int32 values take 16"),
    (Bandit, "unknown-diverged-lane", "steps", "flagged lanes [99] as diverged"),
    (Bandit, "lanes-share-values", "lanes", "the action at step"),
    (Bandit, "fixed-action-count", "tasks", "accepted a task with float32"),
    (Bandit, "too-few-values", "values", "gave 2 values for each observation"),
    (Bandit, "ignores-set-learning", "learning", "after two episodes with learning disabled"),
    (Bandit, "ignores-set-state", "state", "differ from the saved ones"),
    (Bandit, "accepts-any-state", "state", "accepted b'not a state' as a state"),
]
QUICK_FAULTS = {"float32", "one-based-actions"}


def check_service(service, options=None, **arguments):
    with serve_service(service) as address:
        return run_check(service.role, address, options, **arguments)


@pytest.mark.parametrize("service_type", [Corridor, Bandit])
def test_valid_server_passes_every_rule(service_type):
    results = check_service(service_type(), {"level": 2})
    assert not filter_by_status("FAIL", results)
    assert filter_by_status("warn", results).keys() <= {"latency"}
    assert filter_by_status("skip", results).keys() <= {"message", "starts"}


@pytest.mark.slow
@pytest.mark.parametrize("service_type", [Corridor, Bandit])
def test_check_respects_lane_and_session_limits(service_type):
    service = service_type(max_lanes=1, max_sessions=1)
    assert not filter_by_status("FAIL", check_service(service))
    assert set(service.session_lane_counts) == {1}


@pytest.mark.parametrize(
    ("service_type", "fault", "rule", "reason"),
    [
        pytest.param(
            service_type,
            fault,
            rule,
            reason,
            id=f"{service_type.role}-{fault}",
            marks=() if fault in QUICK_FAULTS else pytest.mark.slow,
        )
        for service_type, fault, rule, reason in FAULTS
    ],
)
def test_fault_fails_only_its_rule(service_type, fault, rule, reason):
    failures = filter_by_status("FAIL", check_service(service_type(fault), {"level": 2}))
    assert list(failures) == [rule]
    assert reason in failures[rule]


@pytest.mark.parametrize("decimals", [0, 9], ids=["with-ties", "without-ties"])
def test_trend_p_value_matches_scipy(decimals):
    values = np.random.default_rng(0).normal(np.linspace(0, 2, 40)).round(decimals)
    expected = stats.kendalltau(np.arange(40), values, method="asymptotic").pvalue
    assert compute_trend_p_value(values) == pytest.approx(expected)


def test_constant_values_have_no_trend():
    assert compute_trend_p_value(np.ones(20)) == 1


@pytest.mark.slow
def test_check_fails_when_mid_episode_reset_is_ignored():
    failures = filter_by_status("FAIL", check_service(Corridor("ignores-early-reset")))
    assert "kind 1 (first) is for reset lanes" in failures["episodes"]


@pytest.mark.slow
def test_check_fails_on_big_endian_observations():
    failures = filter_by_status("FAIL", check_service(Corridor("big-endian-observations")))
    assert "which is 4 in the other byte order" in failures["byte-order"]


@pytest.mark.slow
def test_check_warns_when_agent_ignores_masks():
    results = check_service(Bandit("ignores-masks"))
    assert "under the mask" in filter_by_status("warn", results)["masks"]
    assert not filter_by_status("FAIL", results)


@pytest.mark.slow
def test_check_fails_when_request_times_out():
    failures = filter_by_status(
        "FAIL", check_service(Corridor("ignores-unknown-requests"), timeout=2)
    )
    assert list(failures) == ["unclaimed"]
    assert "must end the stream with UNIMPLEMENTED" in failures["unclaimed"]


@pytest.mark.slow
def test_check_fails_when_stream_stays_open():
    with (
        serve_service(Bandit("stream-stays-open")) as address,
        RemoteAgentFactory(Address.parse(address), ClientOptions(timeout=2)) as factory,
    ):
        setup = CheckSetup(
            "agent", Participant(factory, {}), Participant(create_noise_tasks()[0], {})
        )
        with pytest.raises(ProtocolError, match="kept its stream open"):
            check_closing(CheckContext(setup, 10))


@pytest.mark.slow
def test_check_fails_when_session_leaks_after_disconnect():
    failures = filter_by_status("FAIL", check_service(Corridor("leaks-sessions", max_sessions=1)))
    assert list(failures) == ["closing"]
    assert "after a client disconnected" in failures["closing"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "rule", "reason"),
    [
        ("ignores-seeds", "seeds", "seeds 0 to 3 gave the same run"),
        ("narrow-bounds", "bounds", "observation[1] was 4, outside its bounds of 0 to 1"),
        ("time-limit-terminates", "episodes", "every episode terminated after 5 steps"),
        ("auto-reset", "episodes", "return the final observation"),
    ],
)
def test_check_warns_about_likely_mistake(fault, rule, reason):
    assert reason in filter_by_status("warn", check_service(Corridor(fault)))[rule]


@pytest.mark.parametrize(
    ("command", "name", "expected_rules"),
    [
        pytest.param(
            "agent",
            "sarsa",
            {"values", "learning", "state", "snapshots", "metrics", "masks"},
            marks=pytest.mark.slow,
        ),
        ("env", "mountain-car", {"frame", "starts", "snapshots", "stationary"}),
        pytest.param("env", "random-chain", {"model"}, marks=pytest.mark.slow),
    ],
    ids=["sarsa", "mountain-car", "random-chain"],
)
def test_builtin_server_passes(shared, command, name, expected_rules):
    role = "agent" if command == "agent" else "environment"
    results = run_check(role, shared(command, name))
    assert not filter_by_status("FAIL", results)
    assert filter_by_status("ok", results).keys() >= {
        "seeds",
        "closing",
        "lanes",
        "sessions",
        *expected_rules,
    }


@pytest.mark.slow
def test_served_python_agent_passes_with_one_instance(shared):
    address = shared("agent", f"{ROOT}/examples/python/q_learning.py:QLearning")
    # Each task that the class rejects costs its server a new process, so specify one.
    results = run_check("agent", address, task="gym:FrozenLake-v1")
    assert not filter_by_status("FAIL", results)
    assert filter_by_status("ok", results).keys() >= {"seeds", "closing", "values", "state"}
    assert filter_by_status("skip", results).keys() >= {"lanes", "sessions"}


@pytest.mark.slow
def test_command_prints_results_and_names_failed_rules():
    with serve_service(Bandit("ignores-set-state")) as address:
        result = run_cli("check", "agent", address, "--steps=40", "--env=acrobot", "-A", "level=2")
    assert get_error_line(result) == f"error: the agent {address} failed: state."
    lines = [line.split(maxsplit=2) for line in result.stdout.splitlines()]
    assert ["ok", "open", "observations float64[4], actions Discrete(3)"] in lines
    assert ["FAIL", "state"] in [line[:2] for line in lines]


@pytest.mark.slow
def test_command_sends_token(serve, tmp_path):
    (tmp_path / "token").write_text("a secret")
    address = serve("agent", "random", "--token-file", "token").address
    assert "token is missing" in get_error_line(run_cli("check", "agent", address))
    result = run_cli("check", "agent", address, "--token-file", "token", "--steps=10")
    assert result.stdout.endswith("conforms to the protocol.\n"), result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["server", "sarsa"], "is 'server', expected agent or env"),
        (["env", "acrobot", "-A", "alpha=1"], "apply only to `check agent`"),
        (["agent", "sarsa", "-E", "start=rest"], "-E needs --env"),
    ],
)
def test_command_rejects_invalid_arguments(arguments, reason):
    assert reason in get_error_line(run_cli("check", *arguments))


def test_protos_command_writes_files_under_import_path(tmp_path):
    assert run_cli("protos", "a/b").returncode == 0
    expected = {path.name: path.read_bytes() for path in ROOT.glob("protos/rlwire/v1/*.proto")}
    actual = {path.name: path.read_bytes() for path in tmp_path.glob("a/b/rlwire/v1/*")}
    assert {"agent.proto", "environment.proto"} <= expected.keys()
    assert actual == expected


@pytest.mark.slow
def test_protos_command_rejects_file_as_directory(tmp_path):
    (tmp_path / "task.proto").touch()
    assert "task.proto" in get_error_line(run_cli("protos", "task.proto"))
