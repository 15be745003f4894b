"""Opens sessions on the programs of a pool, with an `open` request for each run."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, override

from pydantic_core import to_json

from rlwire.glue import limits
from rlwire.glue.errors import (
    LimitError,
    OptionError,
    PeerLostError,
    UserCodeError,
    format_suggestion,
)
from rlwire.glue.interfaces import (
    Agent,
    AgentFactory,
    Capability,
    Description,
    Environment,
    EnvironmentFactory,
    RunInfo,
    Session,
    SessionFactory,
)
from rlwire.glue.options import OptionTexts, parse_options
from rlwire.glue.task import Task
from rlwire.glue.transport.address import ClientOptions
from rlwire.glue.waiting import wait_until
from rlwire.programs.lines.client import LineClient, encode_json
from rlwire.programs.lines.games import LineGame
from rlwire.programs.lines.responses import (
    AgentOpenResponse,
    BaseEnvironmentResponse,
    GameOpenResponse,
    OpenResponse,
    read_environment_response,
    read_open_response,
)
from rlwire.programs.lines.sessions import LineAgent, LineEnvironment
from rlwire.programs.lines.values import unwrap_singleton, write_seed, write_space
from rlwire.programs.pool import PortPool, ProgramSource


class _LineFactory(SessionFactory):
    """Owns `pool`.

    A `served` factory offers only as many sessions as it has connected programs, since a client's
    request would time out while it waited for a busy one.
    """

    is_remote = True
    possible_capabilities: ClassVar[frozenset[Capability]]

    def __init__(
        self, pool: ProgramSource, client_options: ClientOptions, served: bool = False
    ) -> None:
        self.name = pool.info.name
        self.pool = pool
        self._client_options = client_options
        self._served = served
        self._description = Description(
            pool.info.identity.name,
            pool.info.identity.version,
            summary="A program that speaks the line protocol.",
            capabilities=self.possible_capabilities,
            max_lanes=1,
        )

    @override
    def describe(self) -> Description:
        """Assume every capability until a program has responded to `open`."""
        max_sessions = limits.MAX_SESSIONS
        if self._served and isinstance(self.pool, PortPool):
            max_sessions = max(self.pool.count_programs(), 1)
        return replace(self._description, max_sessions=max_sessions)

    @override
    def close(self) -> None:
        self.pool.close()

    def _open_session[Response: OpenResponse, OpenSession: Session](
        self,
        options: OptionTexts,
        seeds: Sequence[int],
        request_fields: dict[str, Any],
        read_response: Callable[[dict[str, Any]], Response],
        create_session: Callable[[LineClient, Response], OpenSession],
    ) -> OpenSession:
        if len(seeds) != 1:
            raise LimitError(f"{self.name} supports 1 lane in a session, not {len(seeds)}.")
        option_values = self._parse_options(options)
        request = {"seed": write_seed(seeds[0]), "options": option_values, **request_fields}
        client, raw_response = self._send_to_any_program({"open": request})
        with ExitStack() as on_failure:
            on_failure.enter_context(client)
            try:
                response = read_response(raw_response)
                self._reconcile_options(option_values, response.options)
                session = create_session(client, response)
            except OptionError:
                raise
            except (ValueError, OverflowError) as error:
                raise client.create_error(error) from None
            on_failure.pop_all()
        self._description = replace(
            self._description,
            capabilities=frozenset(
                capability
                for capability in Capability
                if capability.name.lower() in response.capabilities
            ),
            repeatable=response.repeatable,
        )
        return session

    def _parse_options(self, options: OptionTexts) -> dict[str, Any]:
        values = parse_options(options)
        for name, value in values.items():
            if encode_json(value) != to_json(value, inf_nan_mode="constants", fallback=str):
                raise OptionError(
                    f"{self.name} cannot take {name}={options[name]:.80}: JSON has no infinity or "
                    "NaN. Use a finite number or null."
                )
        return values

    def _reconcile_options(self, requested: dict[str, Any], effective: dict[str, Any]) -> None:
        """Refuse options that the program ignored, and restore lists of one item in `effective`."""
        for name, value in sorted(requested.items()):
            if name not in effective:
                hint = 'Its response to open lists none under "options".'
                if effective:
                    hint = format_suggestion(name, effective)
                raise OptionError(f"{self.name} has no option {name!r:.80}. {hint}")
            if isinstance(value, list) and unwrap_singleton(value) == effective[name]:
                effective[name] = value

    def _send_to_any_program(self, request: dict[str, Any]) -> tuple[LineClient, dict[str, Any]]:
        """Skip programs that disconnected while they were idle, since they have lost no run."""
        last_error = PeerLostError()

        def try_next_program() -> tuple[LineClient, dict[str, Any]] | None:
            nonlocal last_error
            with ExitStack() as on_failure:
                client = on_failure.enter_context(LineClient(self.pool, self._client_options))
                try:
                    response = client.send_request(request, OptionError)
                except PeerLostError as error:
                    if client.is_new:  # Another replica would fail in the same way.
                        raise _convert_to_user_code_error(error) from None
                    self._client_options.notify(str(error))
                    last_error = error
                    return None
                on_failure.pop_all()
            return client, response

        if result := wait_until(try_next_program, self._client_options.timeout, interval=0):
            return result
        raise _convert_to_user_code_error(last_error)


def _convert_to_user_code_error(error: PeerLostError) -> UserCodeError:
    """Return an error with the same text, after which the run is not retried."""
    converted = UserCodeError(str(error))
    converted.traceback = error.traceback
    return converted


class LineAgentFactory(_LineFactory, AgentFactory):
    """Agents that speak the line protocol."""

    possible_capabilities = frozenset(
        {Capability.MESSAGE, Capability.VALUES, Capability.LEARNING, Capability.STATE}
    )

    @override
    def open(
        self, options: OptionTexts, seeds: Sequence[int], task: Task, runs: Sequence[RunInfo] = ()
    ) -> Agent:
        request_fields = {
            "observations": write_space(task.observation_space),
            "actions": write_space(task.action_space),
            "discount": task.discount,
        }
        if runs:
            run = runs[0]
            request_fields["run"] = {"number": run.number, "folder": run.folder, "steps": run.steps}

        def create_session(client: LineClient, response: AgentOpenResponse) -> Agent:
            return LineAgent(client, response, task)

        read_response = partial(read_open_response, AgentOpenResponse)
        return self._open_session(options, seeds, request_fields, read_response, create_session)


class LineEnvironmentFactory(_LineFactory, EnvironmentFactory):
    """Environments that speak the line protocol."""

    possible_capabilities = frozenset(
        {Capability.MESSAGE, Capability.FRAME, Capability.RESET_OPTIONS}
    )

    @override
    def open(
        self,
        options: OptionTexts,
        seeds: Sequence[int],
        dynamics_seeds: Sequence[int],
        exploring_starts: bool = False,
    ) -> Environment:
        def create_session(client: LineClient, response: BaseEnvironmentResponse) -> Environment:
            # A stationary task is evaluated in a second session, which a port cannot guarantee.
            response.stationary &= self.pool.info.port is None
            if isinstance(response, GameOpenResponse):
                return LineGame(client, response)
            return LineEnvironment(client, response)

        request_fields = {"dynamics_seed": write_seed(dynamics_seeds[0])}
        return self._open_session(
            options, seeds, request_fields, read_environment_response, create_session
        )

    @override
    def open_separate(
        self, options: OptionTexts, seeds: Sequence[int], dynamics_seeds: Sequence[int]
    ) -> Environment:
        self.pool.check_can_start_replica()
        return self.open(options, seeds, dynamics_seeds)
