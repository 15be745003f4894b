"""An agent and an environment that use only the .proto files, and inject faults on request.

The environment is a corridor: `length` steps, each with reward 1. The option `fault`
names the fault to inject at step `at` of a session. With the option `gate`, that step first waits
for the test's `StepGate` on that port.

usage: faulty_server.py [PORT [VERSION]]
"""

import os
import socket
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor

import grpc

from rlwire.v1 import agent_pb2, agent_pb2_grpc, environment_pb2, environment_pb2_grpc

FIRST = 1
MID = 2
TERMINATED = 3
DESCRIPTION = {
    "name": "faulty_server",
    "version": "1",
    "instance_id": os.urandom(8).hex(),
    "max_lanes": 64,
    "max_sessions": 16,
    "repeatable": True,
}


def iter_faults(options):
    """Yield the fault of each step, or None."""
    for _ in range(int(options.get("at", 3)) - 1):
        yield None
    if "gate" in options:
        with socket.create_connection(("127.0.0.1", int(options["gate"]))) as gate:
            gate.recv(1)
    yield options.get("fault")
    while True:
        yield None


class Environment:
    def Describe(self, request, context):
        return environment_pb2.EnvironmentServiceDescribeResponse(description=DESCRIPTION)

    def Session(self, requests, context):
        response = environment_pb2.EnvironmentServiceSessionResponse
        open_request = next(requests).open
        options = dict(open_request.options)
        positions = [0] * len(open_request.seeds)
        length = int(options.get("length", 3))
        width = int(options.get("width", 1))
        box = {"shape": [width], "low": [0], "high": [length]}
        task = {
            "observations": {"box": box},
            "actions": {"discrete": {"count": 2}},
            "discount": 0.5,
        }
        yield response(open={"options": options, "task": task})
        for request, fault in zip(requests, iter_faults(options), strict=False):
            kinds = bytearray()
            rewards = array("d")
            observations = array("d")
            for lane, reset in zip(array("i", request.step.lanes), request.step.reset, strict=True):
                positions[lane] = 0 if reset else positions[lane] + 1
                kinds.append(FIRST if reset else TERMINATED if positions[lane] == length else MID)
                rewards.append(0 if reset else 1)
                observations += array("d", [positions[lane]]) * width
            match fault:
                case "nan-reward":
                    rewards[-1] = float("nan")
                case "nan-observation":
                    observations[-1] = float("nan")
                case "short":
                    observations.pop()
                case "self-reset":
                    kinds[0] = FIRST
                case "bad-kind":
                    kinds[0] = 9
                case "wrong-response":
                    yield response(message={})
                case "end-stream":
                    return
            step = {"kinds": bytes(kinds), "rewards": rewards.tobytes()}
            yield response(step=step | {"observations": [observations.tobytes()]})


class Agent:
    def Describe(self, request, context):
        return agent_pb2.AgentServiceDescribeResponse(description=DESCRIPTION)

    def Session(self, requests, context):
        response = agent_pb2.AgentServiceSessionResponse
        options = dict(next(requests).open.options)
        yield response(open={"options": options})
        for request, fault in zip(requests, iter_faults(options), strict=False):
            actions = array("i", [0] * len(request.step.kinds))
            diverged = []
            match fault:
                case "big-action":
                    actions[0] = 3
                case "negative-action":
                    actions[0] = -1
                case "short":
                    actions.pop()
                case "unknown-lane":
                    diverged = [99]
                case "diverge":
                    diverged = [0]
            yield response(step={"actions": [actions.tobytes()], "diverged_lanes": diverged})


if __name__ == "__main__":
    if len(sys.argv) > 2:
        DESCRIPTION["version"] = sys.argv[2]
    server = grpc.server(ThreadPoolExecutor(32), options=[("grpc.max_receive_message_length", -1)])
    agent_pb2_grpc.add_AgentServiceServicer_to_server(Agent(), server)
    environment_pb2_grpc.add_EnvironmentServiceServicer_to_server(Environment(), server)
    port = server.add_insecure_port(f"127.0.0.1:{sys.argv[1] if len(sys.argv) > 1 else 0}")
    server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()
