"""Agents and environments that a user's own loop holds open, outside any experiment."""

import math
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rlwire.experiment.config.components import make_component
from rlwire.experiment.config.settings import LAUNCH
from rlwire.experiment.config.validation import ExecutionOptions
from rlwire.experiment.connections.endpoints import Endpoint, LaunchOptions
from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.interfaces import Role
from rlwire.glue.options import validate


class OwnedEndpoints(ExitStack):
    """Closes its sessions, connections and processes on `close`, or once `owner` is collected.

    Args:
        owner: The user's object, such as a `Stepper`.
        settings: The connection keywords that were passed to it.
    """

    def __init__(self, owner: object, settings: Mapping[str, Any]) -> None:
        super().__init__()
        owner_name = type(owner).__name__
        for key in settings.keys() - LAUNCH:
            raise OptionError(
                f"{owner_name} has no option {key!r}. {format_suggestion(key, LAUNCH)}"
            )
        execution = validate(ExecutionOptions, settings, owner_name)
        self._launch = LaunchOptions(execution.read_client_options(), execution.spawn)
        # Nothing is needed at exit: servers see the connection close, and children exit with us.
        weakref.finalize(owner, self.close).atexit = False

    def create_endpoint(
        self, role: Role, source: object, options: Mapping[str, Any] | None
    ) -> Endpoint:
        """Return an endpoint for `source`, which is anything that `make_component` takes."""
        component = make_component(role, source, options, Path.cwd())
        if component.replicas:
            raise OptionError(
                f"got {len(component.specs)} {role}s, expected one: only an experiment shares its "
                "runs among replicas."
            )
        return self.enter_context(Endpoint(component, self._launch))


def validate_integer(value: Any, name: str, minimum: int, maximum: float = math.inf) -> int:
    """Return `value`, the parameter `name`, as an int from `minimum` to `maximum`."""
    if (
        isinstance(value, bool)
        or not hasattr(value, "__index__")
        or not minimum <= value <= maximum
    ):
        bounds = (
            f"from {minimum} to {maximum:,}" if maximum < math.inf else f"of at least {minimum}"
        )
        raise OptionError(f"{name} must be an integer {bounds}, not {value!r:.80}.")
    return int(value)
