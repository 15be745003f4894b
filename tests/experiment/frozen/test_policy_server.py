"""`rlwire serve` and PolicyService."""

import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from rlwire.v1 import policy_pb2, policy_pb2_grpc
from support.frozen_cases import PATH
from support.network import make_certificate
from support.policy_client import CHANNEL_OPTIONS, call_act, open_policy_server

OBSERVATION = [-0.5, 0.01]


@pytest.fixture(scope="module")
def channel(trained):
    with open_policy_server(trained.load_agent()) as channel:
        yield channel


def get_error(channel, **fields):
    with pytest.raises(grpc.RpcError) as error:
        call_act(channel, **fields)
    return f"{error.value.code().name}: {error.value.details()}"


def test_act_returns_action_and_values(trained, channel):
    values = trained.load_agent().get_values(OBSERVATION)
    response = call_act(channel, observation=OBSERVATION, include_values=True)
    assert response == {"action": values.argmax(), "values": values.tolist()}


def test_batch_has_one_mask_for_each_observation(channel):
    response = call_act(channel, observations=[OBSERVATION] * 3, action_mask=np.eye(3).tolist())
    assert response == {"actions": [0, 1, 2]}


def test_empty_batch_has_no_actions(channel):
    assert call_act(channel, observations=[], include_values=True) == {"actions": []}


def test_describe_names_run_and_spaces(trained, channel):
    stub = policy_pb2_grpc.PolicyServiceStub(channel)
    response = stub.Describe(policy_pb2.PolicyServiceDescribeRequest())
    assert (response.label, response.run) == ("sarsa on mountain-car", trained.load_agent().run)
    assert list(response.task.observations.box.low) == [-1.2, -0.07]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "INVALID_ARGUMENT: the request sets neither"),
        ({"observation": [1, 2, 3]}, "INVALID_ARGUMENT: the observation [1.0, 2.0, 3.0] does not"),
        ({"observation": [1, None]}, "INVALID_ARGUMENT: the observation [1.0, None] does not"),
        ({"observations": [[0, 0], [0]]}, "INVALID_ARGUMENT: the observation [0.0] does not"),
        ({"observation": [0, 0], "action_mask": [1]}, "INVALID_ARGUMENT: the caller gave the"),
        ({"observations": [0] * 16_385}, "RESOURCE_EXHAUSTED: the request has 16,385"),
        ({"observation": "x" * 2**23}, "RESOURCE_EXHAUSTED"),
    ],
    ids=["empty", "shape", "null", "ragged", "mask", "batch size", "message size"],
)
def test_invalid_request_gets_status_with_cause(channel, fields, expected):
    assert get_error(channel, **fields).startswith(expected)


def test_nested_spaces_are_json_objects_and_lists(train):
    agent = train("sarsa", f"{PATH}:Arm").load_agent()
    choice, (torque,) = agent.act({"joints": {7: [0.5, 0]}, "mode": 4})
    with open_policy_server(agent) as channel:
        response = call_act(channel, observation={"joints": {"7": [0.5, 0]}, "mode": 4})
    assert choice in (5, 6)
    assert response == {"action": [choice, [torque]]}


def test_request_beyond_max_requests_is_refused(trained, monkeypatch):
    agent = trained.load_agent()
    has_started, may_finish = threading.Event(), threading.Event()

    def act_slowly(*_):
        has_started.set()
        may_finish.wait(60)
        return [0]

    monkeypatch.setattr(agent, "act_on_batch", act_slowly)
    with open_policy_server(agent, max_sessions=1) as channel, ThreadPoolExecutor() as threads:
        first_call = threads.submit(call_act, channel, observation=OBSERVATION)
        has_started.wait(60)
        error = get_error(channel, observation=OBSERVATION)
        may_finish.set()
        assert first_call.result() == {"action": 0}
    assert error.startswith("RESOURCE_EXHAUSTED: the server is at its limit of --max-requests 1")


def test_command_requires_token_over_tls(trained, serve, tmp_path):
    certificate, key = make_certificate(tmp_path, "lab")
    flags = "--tls-cert", certificate, "--tls-key", key
    server = serve("serve", trained.folder, "--run", 0, *flags, env={"RLWIRE_TOKEN": "secret"})
    credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
    target = server.address.removeprefix("tls:")
    with grpc.secure_channel(target, credentials, CHANNEL_OPTIONS) as channel:
        assert get_error(channel, observation=OBSERVATION).startswith("UNAUTHENTICATED")
        response = call_act(channel, [("authorization", "Bearer secret")], observation=OBSERVATION)
    assert response == {"action": trained.load_agent(run=0).act(OBSERVATION)}


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="requires grpcurl")
def test_grpcurl_calls_act_through_reflection(trained, serve):
    server = serve("serve", trained.folder)
    request = json.dumps({"observation": OBSERVATION})
    command = "grpcurl", "-plaintext", "-d", request, server.address, "rlwire.v1.PolicyService/Act"
    response = json.loads(subprocess.check_output(command))
    assert response == {"action": trained.load_agent().act(OBSERVATION)}
    server.process.terminate()
    assert server.process.wait(60) == 0
