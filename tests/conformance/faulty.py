"""An environment and an agent that use only the .proto files, with faults that a test selects."""

import json
import random
import threading
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np

from rlwire.conformance.endpoints import check_server
from rlwire.experiment.config.components import make_component
from rlwire.glue.transport.address import ClientOptions
from rlwire.v1 import agent_pb2, agent_pb2_grpc, environment_pb2, environment_pb2_grpc
from support.grpc_servers import serve_servicer

Code = grpc.StatusCode
FIRST = 1
MID = 2
TERMINATED = 3
LENGTH = 4
ANY_STEP = "SNAPSHOT_SUPPORT_ANY_STEP"


def run_check(role, spec, options=None, steps=40, timeout=60, task=None):
    """Run the rules, and return the status and the detail of each by its name."""
    component = make_component(role, spec, options or {}, Path.cwd())
    environment = task and make_component("environment", task, {}, Path.cwd())
    results = check_server(component, ClientOptions(timeout=timeout), steps, environment)
    return {rule: (status, detail) for status, rule, detail in results}


def filter_by_status(expected_status, results):
    """Return the detail of each rule that has `expected_status`."""
    return {rule: detail for rule, (status, detail) in results.items() if status == expected_status}


def encode_array(values, dtype):
    return np.array(values, dtype).tobytes()


class Service:
    def __init__(self, fault="", max_lanes=16, max_sessions=4):
        self.fault = fault
        self.max_lanes = max_lanes
        self.max_sessions = max_sessions
        self.session_slots = threading.Semaphore(1 if fault == "single-session" else max_sessions)
        self.session_lane_counts = []
        self.shared_rng = random.Random()
        self.stopped = threading.Event()

    def Describe(self, request, context):
        description = {
            "instance_id": str(random.random()) if self.fault == "changing-instance-id" else "one",
            "max_lanes": self.max_lanes,
            "max_sessions": self.max_sessions,
            "repeatable": True,
            "features": list(self.features),
        }
        if self.fault == "false-message-claim":
            description["features"].append("FEATURE_MESSAGE")
        return self.describe_response(description=description)

    def Session(self, requests, context):
        if not self.session_slots.acquire(blocking=False):
            context.abort(Code.RESOURCE_EXHAUSTED, "it is busy.")
        lanes = []
        try:
            for request in requests:
                field = request.WhichOneof("request")
                if not hasattr(self, field):
                    if self.fault == "ignores-unknown-requests":
                        continue
                    context.abort(Code.UNIMPLEMENTED, f"it does not implement {field}.")
                response = getattr(self, field)(getattr(request, field), lanes, context)
                yield self.response(**{field: response})
            if self.fault == "extra-response":
                yield self.response(step={})
            if self.fault == "stream-stays-open":
                self.stopped.wait()
        finally:
            if self.fault == "leaks-sessions":
                self.stopped.wait(0.1)  # A cancelled call's requests end just before it does.
            if context.is_active() or self.fault != "leaks-sessions":
                self.session_slots.release()

    def create_rngs(self, request, context):
        if request.options.keys() - {"level"} and self.fault != "accepts-any-option":
            context.abort(Code.INVALID_ARGUMENT, "its only option is level.")
        if len(request.seeds) > (4 if self.fault == "overstates-lanes" else self.max_lanes):
            context.abort(Code.RESOURCE_EXHAUSTED, "too many lanes.")
        self.session_lane_counts.append(len(request.seeds))
        match self.fault:
            case "ignores-seed-zero":
                return [random.Random(seed or None) for seed in request.seeds]
            case "ignores-seeds":
                return [random.Random(1) for _ in request.seeds]
            case "lanes-share-rng":
                return [random.Random(request.seeds[0])] * len(request.seeds)
            case "sessions-share-rng":
                self.shared_rng.seed(request.seeds[0])
                return [self.shared_rng, *map(random.Random, request.seeds[1:])]
        return [random.Random(seed) for seed in request.seeds]

    def get_effective_options(self, request):
        return {} if self.fault == "omits-options" else {"level": "1", **request.options}

    def snapshot(self, request, lanes, context):
        lane = lanes[request.lane]
        return {
            "snapshot": json.dumps(lane | {"rng": lane["rng"].getstate()}, default=int).encode()
        }

    def restore(self, request, lanes, context):
        try:
            saved = json.loads(request.snapshot)
        except ValueError:
            if self.fault == "accepts-any-snapshot":
                return {}
            context.abort(Code.INVALID_ARGUMENT, "the snapshot is not JSON.")
        version, words, gauss = saved.pop("rng")
        lanes[request.lane].update(saved)
        if self.fault != "snapshot-omits-rng":
            lanes[request.lane]["rng"].setstate((version, tuple(words), gauss))
        return {}

    def select_lanes(self, request, lanes):
        lane_numbers = np.frombuffer(request.lanes, "<i4")
        return (
            lanes[: len(lane_numbers)]
            if self.fault == "ignores-lane-numbers"
            else [lanes[number] for number in lane_numbers]
        )


class Corridor(Service):
    """Action 1 moves right with probability 0.75. The last position is terminal."""

    role = "environment"
    features = ["FEATURE_FRAME"]
    describe_response = environment_pb2.EnvironmentServiceDescribeResponse
    response = environment_pb2.EnvironmentServiceSessionResponse
    add_to_server = staticmethod(environment_pb2_grpc.add_EnvironmentServiceServicer_to_server)

    def open(self, request, lanes, context):
        lanes += [{"rng": rng} for rng in self.create_rngs(request, context)]
        high = 1 if self.fault == "narrow-bounds" else LENGTH
        task = {
            "observations": {"box": {"shape": [2], "low": [0], "high": [high]}},
            "actions": {"discrete": {"count": 2}},
            "discount": 99 if self.fault == "discount-in-percent" else 0.99,
            "min_reward": -0.5 if self.fault == "narrow-reward-range" else -1,
            "continuing": self.fault == "false-continuing-claim",
            "has_model": self.fault != "time-limit-terminates",
            "exploring_starts": self.fault == "fixed-exploring-start",
            "stationary": True,
        }
        return {"options": self.get_effective_options(request), "task": task, "snapshots": ANY_STEP}

    def step(self, request, lanes, context):
        actions = np.frombuffer(request.actions[0], "<i4")
        rows = []
        for lane, reset, action in zip(
            self.select_lanes(request, lanes), request.reset, actions, strict=True
        ):
            kind, reward = self.step_lane(lane, reset, action)
            rows.append((kind, reward, (lane["position"], LENGTH - lane["position"])))
        kinds, rewards, observations = map(np.array, zip(*rows, strict=True))
        match self.fault:
            case "zero-based-kinds":
                kinds -= 1
            case "nan-observations":
                observations = np.where(observations == 2, np.nan, observations)
            case "column-major":
                observations = observations.T
        dtype = {"float32": "<f4", "big-endian-observations": ">f8"}.get(self.fault, "<f8")
        return {
            "kinds": encode_array(kinds, "u1"),
            "rewards": encode_array(
                rewards, ">f8" if self.fault == "big-endian-rewards" else "<f8"
            ),
            "masks": bytes([self.fault != "empty-masks"] * 2 * len(rows)),
            "observations": [encode_array(observations, dtype)],
        }

    def step_lane(self, lane, reset, action):
        if reset and (
            self.fault != "ignores-early-reset" or lane.get("position", LENGTH) == LENGTH
        ):
            lane.update(position=0, steps=0, episodes=lane.get("episodes", 0) + 1)
            return FIRST, -1 if self.fault == "reward-on-reset" else 0
        lane["steps"] = lane.get("steps", 0) + 1
        lane["position"] = min(
            lane.get("position", 0) + (lane["rng"].random() < 0.75) * action, LENGTH
        )
        is_terminal = (
            lane["steps"] == 5
            if self.fault == "time-limit-terminates"
            else lane["position"] == LENGTH
        )
        if is_terminal and self.fault == "auto-reset":
            lane["position"] = 0
        drift = lane.get("episodes", 0) if self.fault == "reward-drift" else 0
        return TERMINATED if is_terminal else MID, drift - 1

    def frame(self, request, lanes, context):
        if self.fault == "frame-uses-rng":
            lanes[request.lane]["rng"].random()
        return {"height": 2, "width": 3, "pixels": bytes(24 if self.fault == "RGBA" else 18)}

    def model(self, request, lanes, context):
        states = range(LENGTH + 1)
        forward_probability = 0.7 if self.fault == "model-not-normalized" else 0.75
        probabilities = [1, 0, 1 - 0.75, forward_probability]
        if self.fault == "model-swaps-actions":
            probabilities = probabilities[2:] + probabilities[:2]
        return {
            "states": len(states),
            "actions": 2,
            "observations": [encode_array([(s, LENGTH - s) for s in states], "<f8")],
            "offsets": encode_array(range(0, 4 * len(states) + 1, 2), "<i4"),
            "successors": encode_array([[s, min(s + 1, LENGTH)] * 2 for s in states], "<i4"),
            "probabilities": encode_array(probabilities * len(states), "<f8"),
            "rewards": encode_array([-1] * 2 * len(states), "<f8"),
            "terminal": encode_array([s == LENGTH for s in states], "u1"),
            "start": encode_array([s == 0 for s in states], "<f8"),
        }


class Bandit(Service):
    """An epsilon-greedy bandit agent, which ignores its observations."""

    role = "agent"
    features = ["FEATURE_VALUES", "FEATURE_LEARNING", "FEATURE_STATE"]
    describe_response = agent_pb2.AgentServiceDescribeResponse
    response = agent_pb2.AgentServiceSessionResponse
    add_to_server = staticmethod(agent_pb2_grpc.add_AgentServiceServicer_to_server)

    def open(self, request, lanes, context):
        count = 3 if self.fault == "fixed-action-count" else request.task.actions.discrete.count
        if not count or self.fault == "rejects-all-tasks":
            context.abort(Code.INVALID_ARGUMENT, "the task is unsupported.")
        shared_values = [0.0] * count
        for rng in self.create_rngs(request, context):
            values = shared_values if self.fault == "lanes-share-values" else list(shared_values)
            lanes.append({"rng": rng, "values": values, "learning": True, "action": 0})
        return {"options": self.get_effective_options(request), "snapshots": ANY_STEP, "logs": True}

    def step(self, request, lanes, context):
        selected_lanes = self.select_lanes(request, lanes)
        rewards = np.frombuffer(request.rewards, "<f8")
        for lane, kind, reward in zip(selected_lanes, request.kinds, rewards, strict=True):
            values = lane["values"]
            lane["reward"] = reward
            if kind != FIRST and (lane["learning"] or self.fault == "ignores-set-learning"):
                values[lane["action"]] += 0.5 * (reward - values[lane["action"]])
            lane["action"] = int(np.argmax(values))
            if lane["learning"] and lane["rng"].random() < 0.3:
                lane["action"] = lane["rng"].randrange(len(values))
        if request.masks and self.fault != "ignores-masks":
            for lane, mask in zip(
                selected_lanes,
                np.frombuffer(request.masks, "u1").reshape(len(selected_lanes), -1),
                strict=True,
            ):
                lane["action"] = lane["action"] if mask[lane["action"]] else int(mask.argmax())
        actions = [lane["action"] + (self.fault == "one-based-actions") for lane in selected_lanes]
        return {
            "actions": [encode_array(actions, "<i8" if self.fault == "int64-actions" else "<i4")],
            "diverged_lanes": [99] if self.fault == "unknown-diverged-lane" else [],
        }

    def take_metrics(self, request, lanes, context):
        read_metric = dict.get if self.fault == "repeats-metrics" else dict.pop
        rewards = [
            read_metric(lane, "reward", np.nan) for lane in self.select_lanes(request, lanes)
        ]
        return {"metrics": {"reward": encode_array(rewards, "<f8")}}

    def values(self, request, lanes, context):
        row = lanes[request.lane]["values"]
        if self.fault == "too-few-values":
            row = row[1:]
        return {"values": encode_array([row] * request.count, "<f8")}

    def set_learning(self, request, lanes, context):
        for lane in lanes:
            lane["learning"] = request.learning
        return {}

    def get_state(self, request, lanes, context):
        return {"state": json.dumps(lanes[request.lane]["values"]).encode()}

    def set_state(self, request, lanes, context):
        try:
            values = json.loads(request.state)
        except ValueError:
            if self.fault == "accepts-any-state":
                return {}
            context.abort(Code.INVALID_ARGUMENT, "the state is not JSON.")
        if self.fault != "ignores-set-state":
            lanes[request.lane]["values"] = values
        return {}


@contextmanager
def serve_service(service):
    """Serve `service`, and yield its address."""
    with serve_servicer(service.add_to_server, service) as address:
        try:
            yield address
        finally:
            service.stopped.set()
