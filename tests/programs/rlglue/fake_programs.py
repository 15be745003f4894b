"""RL-Glue programs, written from the wire protocol. They do not import rlwire."""

import enum
import math
import os
import random
import re
import socket
import struct
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

SPEC_PREFIX = "VERSION RL-Glue-3.0 PROBLEMTYPE episodic DISCOUNTFACTOR"


class Code(enum.IntEnum):
    """A copy of RL-Glue's constants, independent of rlwire's."""

    experiment = 1
    agent = 2
    environment = 3
    agent_init = 4
    agent_start = 5
    agent_step = 6
    agent_end = 7
    agent_cleanup = 8
    agent_message = 10
    env_init = 11
    env_start = 12
    env_step = 13
    env_cleanup = 14
    env_message = 19
    RL_init = 20
    RL_start = 21
    RL_step = 22
    RL_cleanup = 23
    RL_return = 24
    RL_num_steps = 25
    RL_num_episodes = 26
    RL_episode = 27
    RL_agent_message = 33
    RL_env_message = 34
    terminate = 35
    RL_env_step = 37
    RL_agent_start = 38


class Frame(NamedTuple):
    code: int
    payload: bytes = b""


class Value(NamedTuple):
    ints: list[int]
    doubles: list[float]
    chars: bytes


class Episode(NamedTuple):
    terminal_flag: int
    step_count: int
    total_reward: float


def pack_frame(code, payload=b""):
    return struct.pack(">ii", code, len(payload)) + payload


def pack_text(text):
    return struct.pack(">i", len(text)) + text


def pack_value(ints=(), doubles=(), chars=b""):
    counts = len(ints), len(doubles), len(chars)
    return struct.pack(">iii{}i{}d{}s".format(*counts), *counts, *ints, *doubles, chars)


def unpack_value(payload):
    int_count, double_count, char_count = struct.unpack_from(">iii", payload)
    *numbers, chars = struct.unpack_from(f">{int_count}i{double_count}d{char_count}s", payload, 12)
    return Value(numbers[:int_count], numbers[int_count:], chars)


class Connection:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", int(port)), timeout=120)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send = self.socket.sendall
        self._reader = self.socket.makefile("rb")

    def read_frame(self):
        """Return the next frame, or None at the end of the stream."""
        if not (header := self._reader.read(8)):
            return None
        code, length = struct.unpack(">ii", header)
        return Frame(code, self._reader.read(length))

    def close(self):
        self._reader.close()
        self.socket.close()


class Experiment(Connection):
    def __init__(self, port):
        super().__init__(port)
        self.send(pack_frame(Code.experiment))

    def call(self, code, payload=b"", result_format=None):
        self.send(pack_frame(code, payload))
        response = self.read_frame()
        assert response.code == code
        if result_format is None:
            return response.payload
        (result,) = struct.unpack(result_format, response.payload)
        return result

    def run_episode(self, step_limit):
        return Episode(
            self.call(Code.RL_episode, struct.pack(">I", step_limit), ">i"),
            self.call(Code.RL_num_steps, result_format=">i"),
            self.call(Code.RL_return, result_format=">d"),
        )


class Program:
    """Handles calls in a thread, and logs their frames in `calls`."""

    role = None

    def __init__(self):
        self.calls = []

    def connect(self, port):
        self.connection = Connection(port)
        self.connection.send(pack_frame(self.role))
        self.thread = threading.Thread(target=self._serve_calls, daemon=True)
        self.thread.start()
        return self

    def wait_for_codes(self):
        """Wait for the program to exit, and return the code of each call."""
        self.thread.join(30)
        assert not self.thread.is_alive()
        return [call.code for call in self.calls]

    def send_response(self, code, payload):
        """Return False to disconnect."""
        self.connection.send(pack_frame(code, self.handle_call(code, payload) or b""))
        return True

    def _serve_calls(self):
        while call := self.connection.read_frame():
            self.calls.append(call)
            if call.code == Code.terminate or not self.send_response(*call):
                break
        self.connection.close()


class ConstantAgent(Program):
    """Always takes `action`, and responds to a message with its text in upper case."""

    role = Code.agent

    def __init__(self, action=None):
        super().__init__()
        self.action = action or pack_value([1])

    def handle_call(self, code, payload):
        if code in (Code.agent_start, Code.agent_step):
            return self.action
        if code == Code.agent_message:
            return pack_text(payload[4:].upper())


class TileSarsa(Program):
    """Sarsa(0) over tiles of two doubles, whose bounds it reads from the task spec."""

    role = Code.agent

    def handle_call(self, code, payload):
        if code == Code.agent_init:
            texts = re.findall(rb"\((.*?)\)", payload[4:])
            *self.bounds, (_, max_action) = [tuple(map(float, text.split())) for text in texts[:3]]
            self.actions = range(int(max_action) + 1)
            self.weights = {}
            self.rng = random.Random(0)
        elif code == Code.agent_start:
            return self._select_action(payload, None)
        elif code == Code.agent_step:
            return self._select_action(payload[8:], *struct.unpack_from(">d", payload))
        elif code == Code.agent_end:
            self._update_weights(*struct.unpack(">d", payload))

    def _select_action(self, observation, reward):
        numbers = unpack_value(observation).doubles
        x, y = (
            8 * (number - low) / (high - low)
            for number, (low, high) in zip(numbers, self.bounds, strict=True)
        )
        tiles = [(k, math.floor(x + k / 8), math.floor(y + 3 * k / 8)) for k in range(8)]
        rows = [self.weights.setdefault(tile, [0.0] * len(self.actions)) for tile in tiles]
        values = [sum(column) for column in zip(*rows, strict=True)]
        action = max(self.actions, key=lambda action: (values[action], self.rng.random()))
        if reward is not None:
            self._update_weights(reward + values[action])
        self.last_rows = rows
        self.last_action = action
        return pack_value([action])

    def _update_weights(self, target):
        td_error = target - sum(row[self.last_action] for row in self.last_rows)
        for row in self.last_rows:
            row[self.last_action] += 0.5 / 8 * td_error


class Corridor(Program):
    """Cells 3 to 9, with moves from -1 to 1 and a reward of -1 a step until the last cell.

    `extra_arrays` are the doubles and chars that it adds to each observation.
    """

    role = Code.environment
    task_spec = (
        f"{SPEC_PREFIX} .5 OBSERVATIONS INTS (3 9) ACTIONS INTS (-1 1)  REWARDS (-1 -1) EXTRA hall"
    ).encode()

    def __init__(self, task_spec=None, terminal_flag=1, extra_arrays=()):
        super().__init__()
        if task_spec is not None:
            self.task_spec = task_spec
        self.terminal_flag = terminal_flag
        self.extra_arrays = extra_arrays
        self.last_cell = 9

    def handle_call(self, code, payload):
        if code == Code.env_init:
            return pack_text(self.task_spec)
        if code == Code.env_start:
            self.cell = 3
            return pack_value([self.cell], *self.extra_arrays)
        if code == Code.env_step:
            self.cell = min(max(self.cell + unpack_value(payload).ints[0], 3), 9)
            flag = self.terminal_flag if self.cell == self.last_cell else 0
            return struct.pack(">id", flag, -1) + pack_value([self.cell], *self.extra_arrays)


class FaultyAgent(ConstantAgent):
    """Sends `invalid_bytes` as its response to the second agent_step of an episode."""

    def __init__(self, invalid_bytes, disconnects=False):
        super().__init__()
        self.invalid_bytes = invalid_bytes
        self.disconnects = disconnects

    def send_response(self, code, payload):
        last_codes = [call.code for call in self.calls[-3:]]
        if last_codes != [Code.agent_start, Code.agent_step, Code.agent_step]:
            return super().send_response(code, payload)
        self.connection.send(self.invalid_bytes)
        return not self.disconnects


class ConfigurableCorridor(Corridor):
    """The message "end N" moves its last cell. Episodes wait for $REPLICAS processes to start."""

    def handle_call(self, code, payload):
        if code == Code.env_message:
            self.last_cell = int(payload[4:].split()[1])
            return pack_text(b"accepted")
        if code == Code.env_start:
            Path(f"replica-{os.getpid()}").touch()
            while len(list(Path().glob("replica-*"))) < int(os.environ.get("REPLICAS", 1)):
                time.sleep(0.01)
        return super().handle_call(code, payload)


if __name__ == "__main__":  # Like a real program, but an argument may override the port.
    class_name, port, *_ = *sys.argv[1:], os.environ["RLGLUE_PORT"]
    globals()[class_name]().connect(port).thread.join()
