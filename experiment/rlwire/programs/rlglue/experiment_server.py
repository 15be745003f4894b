"""Serves an RL-Glue experiment program as `rl_glue` does, including how it counts steps."""

import math
from collections.abc import Callable

from rlwire.glue.errors import PeerLostError
from rlwire.glue.transport.address import ClientOptions
from rlwire.glue.waiting import wait_until
from rlwire.programs.pool import POLL_SECONDS
from rlwire.programs.rlglue.frame_socket import DisconnectedError, FrameSocket, terminate_connection
from rlwire.programs.rlglue.frames import (
    DOUBLE,
    EMPTY_VALUE,
    FLAG_AND_REWARD,
    INT,
    Code,
    pack_text,
    unpack_text,
)
from rlwire.programs.rlglue.pair import RlGluePair
from rlwire.programs.rlglue.ports import RolePort

_REQUEST_CODES = {int(code): code for code in Code if code >= Code.RL_init}
_NOT_TERMINAL = INT.pack(0)
_TERMINAL = INT.pack(1)
# An endless episode must not outlive the experiment that requested it.
_STEPS_PER_DISCONNECT_CHECK = 256


def serve_experiment(port: RolePort, pair: RlGluePair, client_options: ClientOptions) -> None:
    """Wait for every program to connect to `port`, and serve the experiment until it exits."""
    wait_until(port.has_all_roles, interval=POLL_SECONDS)
    port.stop_listening()
    for client in pair.clients:
        client.connect()
    stream = port.take_stream(Code.experiment)
    assert stream is not None
    name = f"the RL-Glue experiment on port {port.number}"
    try:
        frames = FrameSocket(stream.socket, name, client_options.timeout, client_options.notify)
        _ExperimentServer(pair, frames).serve_requests()
    finally:
        terminate_connection(stream.socket)


class _ExperimentServer:
    def __init__(self, pair: RlGluePair, experiment: FrameSocket) -> None:
        self._pair = pair
        self._experiment = experiment
        self._call_agent = pair.agent.call
        self._call_environment = pair.environment.call
        self._step_count = 0
        self._episode_count = 0
        self._episode_return = 0.0
        self._next_action = EMPTY_VALUE
        self._has_stepped = False

    def serve_requests(self) -> None:
        call_agent = self._call_agent
        handlers: dict[Code, Callable[[bytes], bytes | None]] = {
            Code.RL_init: lambda _: self._start_run(),
            Code.RL_start: lambda _: self._start_episode(),
            Code.RL_step: lambda _: self._take_step(),
            Code.RL_cleanup: lambda _: self._pair.end_run(),
            Code.RL_return: lambda _: DOUBLE.pack(self._episode_return),
            Code.RL_num_steps: lambda _: INT.pack(self._step_count % 2**32),
            Code.RL_num_episodes: lambda _: INT.pack(self._episode_count % 2**32),
            Code.RL_episode: lambda payload: self._run_episode(*INT.unpack(payload)),
            Code.RL_agent_message: lambda text: _relay_text(call_agent, Code.agent_message, text),
            Code.RL_env_message: lambda text: _relay_text(
                self._call_environment, Code.env_message, text
            ),
            Code.RL_env_start: lambda _: self._reset_environment(),
            Code.RL_env_step: self._step_environment,
            Code.RL_agent_start: lambda payload: call_agent(Code.agent_start, payload),
            Code.RL_agent_step: lambda payload: call_agent(Code.agent_step, payload),
            Code.RL_agent_end: lambda payload: call_agent(Code.agent_end, payload),
        }
        experiment = self._experiment
        while True:
            try:
                code, payload = experiment.receive_frame(_REQUEST_CODES, "a request", math.inf)
            except DisconnectedError:  # An experiment disconnects when it has finished.
                experiment.close()
                return
            if code == Code.terminate:
                return
            experiment.send_frame(code, handlers[code](payload) or b"")

    def _start_run(self) -> bytes:
        self._step_count = 0
        self._episode_count = 0
        self._episode_return = 0.0
        return pack_text(self._pair.start_run())

    def _reset_environment(self) -> bytes:
        self._step_count = 1
        self._episode_return = 0.0
        return self._call_environment(Code.env_start)

    def _step_environment(self, action: bytes) -> bytes:
        response = self._call_environment(Code.env_step, action)
        terminal_flag, reward = FLAG_AND_REWARD.unpack_from(response)
        self._episode_return += reward
        if terminal_flag == 1:
            self._episode_count += 1
        else:
            self._step_count += 1
        return response

    def _start_episode(self) -> bytes:
        observation = self._reset_environment()
        self._next_action = self._call_agent(Code.agent_start, observation)
        return observation + self._next_action

    def _take_step(self) -> bytes:
        response = self._step_environment(self._next_action)
        if response.startswith(_TERMINAL):
            self._call_agent(Code.agent_end, response[INT.size : FLAG_AND_REWARD.size])
        else:
            self._next_action = self._call_agent(Code.agent_step, response[INT.size :])
            self._has_stepped = True
        return response + (self._next_action if self._has_stepped else EMPTY_VALUE)

    def _run_episode(self, step_limit: int) -> bytes:
        """The step count starts at 1, so a `step_limit` of n allows n - 1 steps. 0 is no limit."""
        self._start_episode()
        terminal_flag = _NOT_TERMINAL
        while terminal_flag == _NOT_TERMINAL and self._step_count < (step_limit or math.inf):
            terminal_flag = self._take_step()[: INT.size]
            is_check_due = self._step_count % _STEPS_PER_DISCONNECT_CHECK == 0
            if is_check_due and self._experiment.is_disconnected():
                raise PeerLostError(f"{self._experiment.name} disconnected during RL_episode.")
        return terminal_flag


def _relay_text(call: Callable[[Code, bytes], bytes], code: Code, payload: bytes) -> bytes:
    """Add the length prefix in both directions, since some programs omit it from an empty text."""
    response = call(code, pack_text(unpack_text(payload)))
    return pack_text(unpack_text(response))
