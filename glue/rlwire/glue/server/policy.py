"""The options that a server accepts from its sessions, and the defaults that it applies."""

import copy
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, override

from rlwire.glue import limits
from rlwire.glue.errors import LimitError, OptionError, ProtocolError
from rlwire.glue.interfaces import Description, Session, SessionFactory
from rlwire.glue.options import OptionTexts, parse_option, parse_options
from rlwire.glue.protocol.handlers import SessionHandler
from rlwire.glue.transport.address import ServerOptions
from rlwire.glue.user_code.loading import is_code_spec

# Called with a new session's bytes and its factory's description. It raises to refuse the session.
OpenListener = Callable[[int, Description], None]


class ServerPolicy[Factory: SessionFactory](SessionFactory):
    """Wraps a served factory. Sessions may set any built-in option, and those in `--allow`.

    Args:
        factory: The served factory.
        defaults: The options that sessions get unless they override them.
        options: The server's settings.

    Attributes:
        create_agent_policy: As in `ServerSpec`.
    """

    handler_type: type[SessionHandler]
    create_agent_policy: Callable[[str, ServerOptions], ServerPolicy[Any]] | None = None
    _on_open: OpenListener

    def __init__(self, factory: Factory, defaults: OptionTexts, options: ServerOptions) -> None:
        factory.check_options(defaults)
        description = factory.describe()
        self.factory = factory
        self.options = options
        self.name = factory.name
        self.builtin = factory.builtin
        self._defaults = defaults
        self._instance_id = secrets.token_hex(16)
        self._observed_description = description
        self._max_lanes = description.max_lanes
        # With a user's basis, any option that the agent does not know goes to the user's code.
        has_user_basis = any(map(is_code_spec, parse_options(defaults).values()))
        self._allows_any_option = self.builtin and not has_user_basis
        self._allowed_options = set(options.allowed)
        if self.builtin:
            self._allowed_options.update(option.name for option in description.options)

    @override
    def describe(self) -> Description:
        description = self.factory.describe()
        return replace(
            description,
            options=tuple(
                option._replace(default=self._defaults.get(option.name, option.default))
                for option in description.options
            ),
            max_sessions=min(description.max_sessions, self.options.max_sessions),
            instance_id=self._instance_id,
            capabilities=description.capabilities | self._observed_description.capabilities,
            repeatable=description.repeatable and self._observed_description.repeatable,
        )

    def update_description(self, description: Description) -> None:
        """Record what a factory function creates, as seen by the process that opened a session."""
        self._observed_description = description

    def copy_with_listener(self, on_open: OpenListener) -> Self:
        """Return a copy for one call, which calls `on_open` for each session that it opens."""
        policy = copy.copy(self)
        policy._on_open = on_open
        return policy

    def register_session[OpenSession: Session](
        self, session: OpenSession, lane_count: int
    ) -> OpenSession:
        """Report `session` to the listener and return it, or close it if the listener refuses."""
        try:
            self._on_open(lane_count * session.footprint.lane_bytes, self.factory.describe())
        except BaseException:
            session.close()
            raise
        return session

    def resolve_options(self, overrides: OptionTexts, seeds: Sequence[int]) -> OptionTexts:
        """Validate a session's `overrides` and `seeds`, and return its effective options."""
        if not seeds:
            raise ProtocolError("a session needs one seed for each lane, and at least one lane.")
        if len(seeds) > self._max_lanes:
            raise LimitError(f"a session holds {self._max_lanes:,} lanes, not {len(seeds):,}.")
        if max(seeds) > limits.MAX_SEED:
            raise ProtocolError(f"the seed {max(seeds)} is too big. Seeds are below 2^53.")
        character_count = sum(map(len, [*overrides, *overrides.values()]))
        if character_count > limits.MAX_OPTION_CHARACTERS:
            raise LimitError(
                f"options may take {limits.MAX_OPTION_CHARACTERS:,} characters, "
                f"not {character_count:,}."
            )
        for name, text in overrides.items():
            if text != self._defaults.get(name):
                self._check_override(name, text)
        return {**self._defaults, **overrides}

    def _check_override(self, name: str, text: str) -> None:
        if is_code_spec(parse_option(text)):
            raise OptionError(
                f"{name}={text:.80} names code, which a session may not. "
                "Give it when the server starts."
            )
        if not (self._allows_any_option or name in self._allowed_options):
            raise OptionError(
                f"sessions may not set {name!r:.80} on {self.name}. "
                f"Start its server with --allow {name:.80}."
            )
