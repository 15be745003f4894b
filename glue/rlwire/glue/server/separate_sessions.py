"""Opens a session of a user's environment in a new process, for `open_separate`."""

import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, override

from rlwire.glue.errors import UnsupportedError
from rlwire.glue.interfaces import Closeable, Environment, EnvironmentFactory
from rlwire.glue.options import OptionTexts
from rlwire.glue.process.context import ProcessContext, make_portable_error
from rlwire.glue.process.python_process import ProcessExitedError, PythonProcess
from rlwire.glue.process.runner import Runner, Template, fork_sibling
from rlwire.glue.user_code.payload import CodePayload, read_code_payload
from rlwire.glue.user_code.process_setup import get_search_path, prepare_process

_CHANNEL_MODULE = "rlwire.glue.server.private_channel"

# The factories of this process by key, which its forks inherit.
_factories: weakref.WeakValueDictionary[str, EnvironmentFactory] = weakref.WeakValueDictionary()
_rebuilt_factories: list[EnvironmentFactory] = []


class SeparateSessionOpener(Closeable):
    """Opens sessions of `factory` in other processes.

    Create it together with the factory, so that it captures the code before any run changes it.

    Args:
        factory: The factory, which a sibling of this process may have inherited.
        create_factory: Creates an equal factory in a process that has not.
        source: The factory's spec, or its class or function if that was passed in Python.
    """

    def __init__(
        self,
        factory: EnvironmentFactory,
        create_factory: Callable[[], EnvironmentFactory],
        source: Any,
    ) -> None:
        self._name = factory.name
        self._key = secrets.token_hex(8)
        _factories[self._key] = factory
        payload = read_code_payload([source])
        self._pickle_error = payload.pickle_error
        self._directory = os.getcwd()
        self._loader = partial(
            _load_factory,
            key=self._key,
            payload=payload,
            search_path=get_search_path(),
            directory=self._directory,
            pickled_creator=b"" if self._pickle_error else payload.pickle_value(create_factory),
            version=factory.describe().version,
        )
        self._runner: Runner | None = None
        self._template: Template | None = None
        self._lock = threading.Lock()

    def open_session(
        self, options: OptionTexts, seeds: Sequence[int], dynamics_seeds: Sequence[int]
    ) -> Environment:
        """Return a session in a new process, which exits when the session is closed.

        Raises:
            UnsupportedError: The code cannot be sent to another process.
        """
        from rlwire.glue.server.private_channel import open_environment_in  # It imports protobuf.

        try:
            process = self._start_process()
        except ProcessExitedError as error:
            raise error.explain(self._name) from None
        return open_environment_in(process, self._name, options, seeds, dynamics_seeds)

    @override
    def close(self) -> None:
        if self._runner:
            self._runner.close()

    def _start_process(self) -> PythonProcess:
        """Return a process that serves one session of the factory."""
        process = fork_sibling() or self._get_template().start_process()
        try:
            process.call_function(partial(_serve_session, key=self._key))
            if not process.receive():
                self._require_picklable()
                process.send(self._loader)
                if error := process.receive():
                    raise error
        except BaseException:
            process.close()
            raise
        return process

    def _get_template(self) -> Template:
        self._require_picklable()
        with self._lock:
            if not self._template:
                self._runner = Runner(_CHANNEL_MODULE, self._directory)
                self._template = self._runner.create_template(self._loader)
                weakref.finalize(self, self._runner.close)
            return self._template

    def _require_picklable(self) -> None:
        if self._pickle_error:
            raise UnsupportedError(f"{self._pickle_error}.")


def _load_factory(
    context: ProcessContext,
    key: str,
    payload: CodePayload,
    search_path: list[str],
    directory: str,
    pickled_creator: bytes,
    version: str,
) -> bool:
    os.chdir(directory)
    prepare_process(payload, search_path)
    for spec in payload.registrations:
        payload.register_environment(spec)
    factory = payload.unpickle_value(pickled_creator)()
    if (actual_version := factory.describe().version) != version:
        raise UnsupportedError(
            f"{factory.name} has version {actual_version} in a new process, expected {version}."
        )
    _rebuilt_factories.append(factory)
    _factories[key] = factory
    return True


def _serve_session(context: ProcessContext, key: str) -> None:
    """Tell the parent whether this process has the factory `key`, load it if not, and serve it."""
    from rlwire.glue.server.private_channel import serve_environment

    context.connection.send(key in _factories)
    if key not in _factories:
        loader = context.connection.recv()
        try:
            loader(context)
        except Exception as error:
            context.connection.send(make_portable_error(error))
            return
        context.connection.send(None)
    serve_environment(context, _factories[key])
