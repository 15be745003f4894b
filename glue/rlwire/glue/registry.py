"""Built-in classes by name. Each is imported on first use."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from typing import cast

from rlwire.glue.errors import OptionError, format_suggestion


class Registry[Entry]:
    """Maps names to classes.

    Args:
        kind: What the classes are, for error messages, such as "agent".
        import_paths: The `module:Name` of each class, by name.
    """

    def __init__(self, kind: str, import_paths: Mapping[str, str]) -> None:
        self.kind = kind
        self._import_paths = import_paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._import_paths)

    def require(self, name: str) -> None:
        """Raise OptionError, with a suggestion, unless `name` is registered."""
        if name not in self._import_paths:
            raise OptionError(
                f"there is no {self.kind} named {name!r:.80}. {format_suggestion(name, self)}"
            )

    def load(self, name: str) -> type[Entry]:
        """Import and return the class `name`."""
        self.require(name)
        return cast(type[Entry], pkgutil.resolve_name(self._import_paths[name]))


def get_summary_line(documented: object) -> str:
    """Return the first line of the docstring of `documented`."""
    return (inspect.getdoc(documented) or "").partition("\n")[0]
