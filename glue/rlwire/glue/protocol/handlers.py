"""The server end of AgentService and EnvironmentService: each request calls a validated session."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, override

import numpy as np

from rlwire.glue import limits
from rlwire.glue.arrays import Batch, Floats, Ints
from rlwire.glue.errors import ProtocolError, UnsupportedError
from rlwire.glue.interfaces import RunInfo, Session, Timestep
from rlwire.glue.protocol import codec, plain_data
from rlwire.glue.protocol.array_codec import FLOAT64, INT32, BatchCodec, decode_unsized_array
from rlwire.glue.protocol.dataset_chunks import ChunkBuffer
from rlwire.glue.protocol.services import AGENT_SERVICE, ENVIRONMENT_SERVICE, Service, parse
from rlwire.glue.protocol.step_codec import (
    Step,
    StepCodec,
    attach_extras,
    create_agent_codecs,
    create_environment_codecs,
    encode_extras,
)
from rlwire.glue.protocol.turn_codec import TurnCodec
from rlwire.glue.transport.channel import COUNTER_BYTES, LANE_COUNTER, STEP_COUNTER, Parts, Received
from rlwire.glue.validation.sessions import open_agent, open_environment
from rlwire.v1 import agent_pb2

CLIENT = "the client"  # Names the sender of a request in an error.
# A larger snapshot would not fit in a message, so it is reported as unavailable.
MAX_SNAPSHOT_BYTES = limits.MAX_MESSAGE_BYTES - 1_024


class SessionHandler(ABC):
    """Serves one session of `factory`.

    For each field of a request, `_on_<field>` fills in the same field of the response.
    The lanes and the steps are counted in `counters`, as `ServerStream.counters` describes.
    """

    service: Service
    session: Session | None = None
    _request_codec: StepCodec | None = None
    _response_codec: StepCodec

    def __init__(self, factory: Any, counters: memoryview | None = None) -> None:
        self._factory = factory
        self._counters = counters or memoryview(bytearray(COUNTER_BYTES)).cast("q")

    def close(self) -> None:
        """Close the session, if it was opened."""
        if self.session is not None:
            self.session.close()

    def handle_request(self, data: Received) -> Parts:
        """Handle the encoded request `data`, and return the encoded response."""
        if self._request_codec and (step := self._request_codec.unpack(data)):
            return self._response_codec.pack(*self._step(*step))
        request = parse(self.service.request, data, CLIENT)
        field = request.WhichOneof("request")
        if field == "step" and self._request_codec:
            step = self._request_codec.decode(request.step)
            return self._response_codec.encode(*self._step(*step))
        if field is None:
            raise UnsupportedError("the request is empty, or of a kind that this server lacks.")
        if (field == "open") != (self.session is None):
            raise ProtocolError(f"the client sent {field}, but open comes first, and only once.")
        response = self.service.response()
        response_field = getattr(response, field)
        response_field.SetInParent()
        getattr(self, f"_on_{field}")(getattr(request, field), response_field)
        if field == "open":
            self._counters[LANE_COUNTER] = len(request.open.seeds)
        return (response.SerializeToString(),)

    @abstractmethod
    def _step(self, columns: Batch, batch: Batch, extras: Any) -> Step:
        """Step the session with a decoded request, and return the response to encode."""

    def _on_snapshot(self, request: Any, response: Any) -> None:
        snapshot = self._require_snapshot_support().snapshot(request.lane)
        if len(snapshot) <= MAX_SNAPSHOT_BYTES:
            response.snapshot = snapshot

    def _on_restore(self, request: Any, response: Any) -> None:
        self._require_snapshot_support().restore(request.lane, request.snapshot)

    def _on_message(self, request: Any, response: Any) -> None:
        assert self.session is not None
        response.text = self.session.message(request.lane, request.text)

    def _require_snapshot_support(self) -> Session:
        if not (self.session and self.session.snapshots):
            raise UnsupportedError("it does not support snapshots.")
        return self.session

    def _attach_session(self, session: Session, open_response: Any) -> None:
        """Take ownership of `session`, and fill in the fields that both roles have."""
        self.session = session
        open_response.options.update(session.options)
        open_response.lane_bytes, open_response.step_bytes = session.footprint
        open_response.snapshots = int(session.snapshots)
        for flag in self.service.session_flags:
            setattr(open_response, flag, bool(getattr(session, flag)))


class EnvironmentHandler(SessionHandler):
    """Serves one session of EnvironmentService."""

    service = ENVIRONMENT_SERVICE

    def _on_open(self, request: Any, response: Any) -> None:
        self._environment = open_environment(
            self._factory,
            dict(request.options),
            list(request.seeds),
            list(request.dynamics_seeds),
            request.exploring_starts,
            CLIENT,
        )
        self._attach_session(self._environment, response)
        task = self._environment.task
        step_bytes = len(request.seeds) * task.observations.lane_bytes
        limits.check_message(step_bytes, "a step's observations")
        response.task.CopyFrom(codec.encode_task(task))
        response.no_info = not self._environment.has_info
        self._request_codec, self._response_codec = create_environment_codecs(task, CLIENT)
        self._turn_codec = TurnCodec(task, CLIENT)
        self._reads_info_data = request.reads_info_data

    @override
    def _step(self, columns: Batch, batch: Batch, extras: Any) -> Step:
        lanes, reset = columns
        self._counters[STEP_COUNTER] += len(lanes)
        timestep = self._environment.step(lanes, reset, batch)
        extras = encode_extras(timestep, with_info=self._reads_info_data)
        if timestep.info and not self._reads_info_data:
            extras["info"] = plain_data.encode_info_columns(timestep.info)
        return (timestep.step_types, timestep.rewards), timestep.observations, extras

    def _on_step_players(self, request: Any, response: Any) -> None:
        command, actions = self._turn_codec.decode_request(request)
        self._counters[STEP_COUNTER] += 1
        self._turn_codec.encode_turns(self._environment.step_players(command, actions), response)

    def _on_set_reset_options(self, request: Any, response: Any) -> None:
        options = plain_data.decode_options(request.options, CLIENT)
        self._environment.set_reset_options(request.lane, options)

    def _on_reseed(self, request: Any, response: Any) -> None:
        self._environment.reseed(request.lane, request.seed)

    def _on_get_normalization(self, request: Any, response: Any) -> None:
        response.statistics = self._environment.get_normalization(request.lane)

    def _on_set_normalization(self, request: Any, response: Any) -> None:
        self._environment.set_normalization(request.lane, request.statistics, request.frozen)

    def _on_frame(self, request: Any, response: Any) -> None:
        pixels = self._environment.frame(request.lane)
        response.height, response.width = pixels.shape[:2]
        response.pixels = pixels.tobytes()

    def _on_model(self, request: Any, response: Any) -> None:
        response.CopyFrom(codec.encode_model(self._environment.model(request.lane)))


class AgentHandler(SessionHandler):
    """Serves one session of AgentService."""

    service = AGENT_SERVICE

    def _on_open(self, request: Any, response: Any) -> None:
        task = codec.decode_task(request.task, CLIENT)
        seeds = list(request.seeds)
        limits.check_message(len(seeds) * task.actions.lane_bytes, "a step's actions")
        runs = [
            RunInfo(run.number, run.folder, run.steps, run.num_envs or 1) for run in request.runs
        ]
        self._task = task
        self._dataset_chunks = ChunkBuffer(task, CLIENT)
        self._agent = open_agent(self._factory, dict(request.options), seeds, task, CLIENT, runs)
        self._attach_session(self._agent, response)
        self._observation_codec = BatchCodec(task.observations, "observation", CLIENT)
        self._request_codec, self._response_codec = create_agent_codecs(task, CLIENT)
        response.normalization = self._agent.normalization
        if self._agent.wants_walks:
            response.wants_walks.CopyFrom(agent_pb2.Walks(**vars(self._agent.wants_walks)))

    @override
    def _step(self, columns: Batch, batch: Batch, extras: Any) -> Step:
        lanes, step_types, rewards = columns
        self._counters[STEP_COUNTER] += len(lanes)
        timestep = Timestep(step_types, rewards, batch)
        if extras is not None:
            timestep = attach_extras(timestep, extras, self._task, CLIENT, self._agent.wants_info)
        actions, diverged = self._agent.step(lanes, timestep)
        return (), actions, {"diverged_lanes": diverged} if diverged else {}

    def _on_take_metrics(self, request: Any, response: Any) -> None:
        response.metrics.update(_encode_metrics(self._agent.take_metrics(_decode_lanes(request))))

    def _on_finish_runs(self, request: Any, response: Any) -> None:
        response.metrics.update(_encode_metrics(self._agent.finish_runs(_decode_lanes(request))))

    def _on_prepare(self, request: Any, response: Any) -> None:
        model = None
        walks = None
        if request.HasField("model"):
            model = codec.decode_model(request.model, self._task, CLIENT)
        if request.HasField("walks"):
            walks = codec.decode_transitions(request.walks, self._task, CLIENT)
        self._agent.prepare(_decode_lanes(request), model, walks)
        response.options.update(self._agent.options)

    def _on_learn_offline(self, request: Any, response: Any) -> None:
        if not self._agent.learns_offline:
            raise UnsupportedError("it does not implement learn_offline.")
        if request.HasField("transitions"):
            self._dataset_chunks.append_chunk(request.transitions)
        else:
            dataset = self._dataset_chunks.get_dataset()
            response.diverged = self._agent.learn_offline(request.lane, dataset)

    def _on_values(self, request: Any, response: Any) -> None:
        if not request.count:
            raise ProtocolError("the client sent values with a count of 0, expected at least 1.")
        observations = self._observation_codec.decode(request.observations, request.count)
        values = self._agent.values(request.lane, observations)
        response.values = np.asarray(values, FLOAT64).tobytes()

    def _on_set_learning(self, request: Any, response: Any) -> None:
        self._agent.set_learning(request.learning)

    def _on_get_state(self, request: Any, response: Any) -> None:
        response.state = self._agent.get_state(request.lane)

    def _on_set_state(self, request: Any, response: Any) -> None:
        self._agent.set_state(request.lane, request.state)
        response.options.update(self._agent.options)


def _decode_lanes(request: Any) -> Ints:
    return decode_unsized_array(request.lanes, INT32, "lanes", CLIENT)


def _encode_metrics(metrics: Mapping[str, Floats]) -> dict[str, bytes]:
    return {name: np.asarray(values, FLOAT64).tobytes() for name, values in metrics.items()}
