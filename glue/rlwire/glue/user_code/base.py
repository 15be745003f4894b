"""Base classes of the factories and sessions that run a user's agent or environment."""

import hashlib
import json
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, override

from rlwire.glue import signing
from rlwire.glue.errors import OptionError, ProtocolError, RlwireError, UnsupportedError
from rlwire.glue.interfaces import Description, Session, SessionFactory, SnapshotSupport
from rlwire.glue.options import OptionTexts
from rlwire.glue.user_code import pickling, process_setup
from rlwire.glue.user_code.constructor import UserConstructor
from rlwire.glue.user_code.global_rngs import GlobalRngs
from rlwire.glue.user_code.loading import translate_user_errors
from rlwire.glue.user_code.resolution import UserCode
from rlwire.glue.user_code.variables import Variables

SNAPSHOT_METHODS = ("get_snapshot", "set_snapshot")
# Distinguishes the signature of a pickle from those of other data signed with the same key.
_SIGNATURE_PREFIX = b"rlwire snapshot\0"


class UserFactory(SessionFactory):
    """Opens sessions of a user's class or function.

    A factory that is `served` gets snapshots from its clients, so it unpickles only those that
    were signed with this machine's key.
    """

    seeds_globals = True  # False if the global generators belong to the session's caller.

    def __init__(self, code: UserCode, constructor: UserConstructor, served: bool) -> None:
        self.name = code.name
        self.code = code
        self.constructor = constructor
        self.served = served
        self._capabilities = constructor.get_capabilities()

    @override
    def describe(self) -> Description:
        return Description(
            self.name,
            self.code.version,
            self.constructor.summary,
            self.constructor.describe_options(),
            self._capabilities,
            self.constructor.repeatable,
            isolated=self.constructor.isolated,
        )

    @override
    def check_options(self, options: OptionTexts) -> None:
        self.constructor.convert_options(options)


class _WorkingDirectoryGuard:
    """Restores the working directory when the last open session closes."""

    def __init__(self) -> None:
        self._session_count = 0
        self._directory = ""

    @contextmanager
    def register_session(self) -> Iterator[None]:
        if not self._session_count:
            self._directory = os.getcwd()
        self._session_count += 1
        try:
            yield
        finally:
            self._session_count -= 1
            if not self._session_count:
                os.chdir(self._directory)


_working_directory_guard = _WorkingDirectoryGuard()


class UserSession(Session):
    """A session with one instance of a user's class in each lane.

    A snapshot has three sections: a line of JSON with the state that rlwire keeps for the lane,
    a pickle of the objects that `get_snapshot` does not cover, and the result of `get_snapshot`.
    """

    _pickle_support: SnapshotSupport  # The points at which a lane may be pickled.

    def __init__(self, factory: UserFactory, options: OptionTexts, seeds: Sequence[int]) -> None:
        factory.constructor.check_required_options(options)
        factory.code.make_current()
        definitions = factory.code.standalone_definitions
        process_setup.add_to_main(definitions)
        self._factory = factory
        self._name = factory.name
        self._user_options = options
        self.options = factory.constructor.get_effective_options(options)
        self._instances: list[Any] = []
        self._cleanups = ExitStack()  # It calls every callback, even if one raises.
        self._variables = Variables(factory.code, definitions)
        is_isolated = factory.constructor.isolated
        # Lanes that share a process must keep no state in it, so none is saved for them.
        self._owns_process_state = is_isolated and len(seeds) == 1
        self._seeds_globals = is_isolated and factory.seeds_globals
        self._global_rngs = GlobalRngs(seeds[0] if self._seeds_globals else None)
        try:
            if is_isolated:
                self._cleanups.enter_context(_working_directory_guard.register_session())
            self._cleanups.callback(self._close_global_rngs)
            if self._seeds_globals:
                self._variables.seed(seeds[0])
            for seed in seeds:
                self._add_lane(seed)
            self._has_snapshot_methods = all(
                callable(self._find_method(0, name)) for name in SNAPSHOT_METHODS
            )
            self.snapshots = self._detect_snapshot_support()
            # Opening another session may draw random numbers, which must not come from these.
            self._global_rngs.swap_out()
        except BaseException as error:
            try:
                self.close()
            except RlwireError as close_error:  # The first error is the one to report.
                error.add_note(str(close_error))
            raise

    @abstractmethod
    def _add_lane(self, seed: int) -> None:
        """Construct an instance, append it to `_instances`, and register its cleanup."""

    @abstractmethod
    def _get_lane_state(self, lane: int) -> Any:
        """Return the state that rlwire keeps for `lane`, in JSON-serializable types."""

    @abstractmethod
    def _set_lane_state(self, lane: int, state: Any) -> None:
        """Load a result of `_get_lane_state`."""

    @abstractmethod
    def _get_named_objects(self, lane: int) -> dict[str, Any]:
        """Return the objects of `lane` that a pickle refers to by name, instead of copying."""

    @abstractmethod
    def _get_object_states(self, lane: int) -> list[Any]:
        """Return the state of each object of `lane` that `get_snapshot` does not cover."""

    @abstractmethod
    def _set_object_states(self, lane: int, states: list[Any]) -> None:
        """Load a result of `_get_object_states` into the existing objects."""

    @override
    def message(self, lane: int, text: str) -> str:
        response = self._call_method(lane, "message", text)
        return "" if response is None else str(response)

    @override
    def snapshot(self, lane: int) -> bytes:
        if not self.snapshots:
            return super().snapshot(lane)
        header = {"lane": self._get_lane_state(lane), "rngs": self._global_rngs.get_state()}
        try:
            value = self._get_value_to_pickle(lane)
            pickled = pickling.dumps(value, self._get_all_named_objects(lane)) if value else b""
        except Exception:  # An object cannot be pickled, perhaps only at this step.
            return b""
        header["pickle_size"] = len(pickled)
        if pickled and self._factory.served:
            header["signature"] = signing.sign(_get_message_to_sign(pickled))
        user_data = b""
        if self._has_snapshot_methods:
            user_data = self._call_bytes_method(lane, "get_snapshot")
        return b"".join([json.dumps(header).encode(), b"\n", pickled, user_data])

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        if not self.snapshots:
            return super().restore(lane, snapshot)
        with self._translate_decode_errors():
            pickle_start = snapshot.index(b"\n") + 1
            header = json.loads(snapshot[:pickle_start])
            pickle_end = pickle_start + header["pickle_size"]
            pickled = snapshot[pickle_start:pickle_end]
            signature = str(header.get("signature", ""))
        if pickled or not self._has_snapshot_methods:
            self._restore_pickle(lane, pickled, signature)
        if self._has_snapshot_methods:
            self._call_method(lane, "set_snapshot", snapshot[pickle_end:])
        # These are last, because the user's code may draw random numbers while it is restored.
        with self._translate_decode_errors():
            self._set_lane_state(lane, header["lane"])
            self._global_rngs.set_state(header["rngs"])

    @override
    def close(self) -> None:
        with self._enter_user_code():
            self._cleanups.close()

    @contextmanager
    def _enter_user_code(self) -> Iterator[None]:
        """Activate the session's generators and wrap exceptions. `step` inlines this for speed."""
        self._global_rngs.swap_in()
        with translate_user_errors(self._name):
            yield

    def _close_global_rngs(self) -> None:
        self._global_rngs.close()

    def _find_method(self, lane: int, name: str) -> Any:
        return getattr(self._instances[lane], name, None)

    def _call_method(self, lane: int, name: str, *arguments: Any) -> Any:
        with self._enter_user_code():
            method: Callable[..., Any] = self._find_method(lane, name)
            if not callable(method):
                raise UnsupportedError(f"{self._name} has no method {name}.")
            return method(*arguments)

    def _call_bytes_method(self, lane: int, name: str) -> bytes:
        data = self._call_method(lane, name)
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ProtocolError(
                f"{self._name}.{name} must return bytes, not {type(data).__name__}."
            )
        return bytes(data)

    def _detect_snapshot_support(self) -> SnapshotSupport:
        try:
            value = self._get_value_to_pickle(0)
        except Exception:  # `__getstate__` is the user's code.
            return SnapshotSupport.NONE
        if not pickling.can_pickle(value, self._get_all_named_objects(0)):
            return SnapshotSupport.NONE
        if self._has_snapshot_methods:
            return SnapshotSupport.BETWEEN_EPISODES
        return self._pickle_support

    def _get_value_to_pickle(self, lane: int) -> tuple[list[Any], Any] | None:
        """Return the object states and the module variables, or None if there is neither."""
        states = self._get_object_states(lane)
        if self._owns_process_state and not self._has_snapshot_methods:
            return states, self._variables.get_state()
        return (states, None) if states else None

    def _restore_pickle(self, lane: int, pickled: bytes, signature: str) -> None:
        if self._factory.served and not signing.is_signed(_get_message_to_sign(pickled), signature):
            raise OptionError(
                f"this is not a snapshot of {self._name} that was signed on this server's machine."
            )
        with self._enter_user_code():
            value = pickling.loads(pickled, self._get_all_named_objects(lane))
            with self._translate_decode_errors():
                states, variables = value
                self._set_object_states(lane, states)
                if variables and self._owns_process_state:
                    self._variables.set_state(variables)

    def _get_all_named_objects(self, lane: int) -> dict[str, Any]:
        return self._variables.named | self._get_named_objects(lane)

    @contextmanager
    def _translate_decode_errors(self) -> Iterator[None]:
        try:
            yield
        except OptionError:
            raise
        except (ValueError, TypeError, LookupError, OverflowError, RuntimeError) as error:
            raise OptionError(f"this is not a snapshot of {self._name}: {error}") from None


def _get_message_to_sign(pickled: bytes) -> bytes:
    return _SIGNATURE_PREFIX + hashlib.sha256(pickled).digest()
