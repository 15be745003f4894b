"""What the factories of built-in agents and environments share."""

from typing import Any, ClassVar, override

from rlwire.glue import __version__
from rlwire.glue.interfaces import Description, SessionFactory
from rlwire.glue.options import describe_options
from rlwire.glue.registry import Registry, get_summary_line


class BuiltinFactory(SessionFactory):
    """Describes a class from `registry` by its docstring, `options_model` and `capabilities`."""

    builtin = True
    registry: ClassVar[Registry[Any]]

    def __init__(self, name: str) -> None:
        self.name = name
        self.session_class = self.registry.load(name)

    @override
    def describe(self) -> Description:
        return Description(
            self.name,
            __version__,
            get_summary_line(self.session_class),
            describe_options(self.session_class.options_model),
            self.session_class.capabilities,
        )
