"""Converts an option's text to the type that a user's parameter declares."""

import contextlib
import dataclasses
import inspect
import sys
import types
import typing
from annotationlib import ForwardRef
from collections.abc import Iterable
from typing import Any

import numpy as np
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from rlwire.glue.options import get_record_fields, parse_python_option

_SCALAR_TYPE_NAMES = {bool: "true|false", int: "integer", float: "number", str: "text"}


@dataclasses.dataclass(frozen=True)
class ParameterType:
    """What a parameter's annotation and default say about its values.

    Attributes:
        annotation: The evaluated annotation without `| None`, or `Any` if it is unknown.
        is_optional: Whether None is a valid value.
        default: The parameter's default, or `inspect.Parameter.empty`.
    """

    annotation: Any
    is_optional: bool
    default: Any

    @classmethod
    def from_parameter(cls, parameter: inspect.Parameter, owner: Any) -> ParameterType:
        """Evaluate the annotation of `parameter`, which belongs to the callable `owner`."""
        annotation = _evaluate_annotation(parameter.annotation, owner)
        default = parameter.default
        is_optional = default is None
        if isinstance(annotation, types.UnionType) and types.NoneType in annotation.__args__:
            is_optional = True
            members = tuple(item for item in annotation.__args__ if item is not types.NoneType)
            annotation = typing.Union[members]  # noqa: UP007  The members are known at run time.
        if annotation is Any:
            annotation = _infer_type_from_default(default)
        return cls(annotation, is_optional, default)

    @property
    def name(self) -> str:
        """The type's name in the component's description."""
        described = type(self.default) if self.annotation is Any else self.annotation
        return _SCALAR_TYPE_NAMES.get(described, "any") if isinstance(described, type) else "any"

    @property
    def is_scalar(self) -> bool:
        """Whether the type is bool, int, float or str."""
        return isinstance(self.annotation, type) and self.annotation in _SCALAR_TYPE_NAMES

    @property
    def record_class(self) -> type | None:
        """The dataclass or Pydantic model whose fields are options, if the type is one."""
        annotation = self.annotation
        if not isinstance(annotation, type):
            return None
        if not (dataclasses.is_dataclass(annotation) or issubclass(annotation, BaseModel)):
            return None
        return type(self.default) if isinstance(self.default, annotation) else annotation

    def convert_text(self, text: str) -> Any:
        """Parse `text` as a value of this type.

        Raises:
            ValueError: If it is not one. The message says what was expected.
        """
        value = parse_python_option(text)
        # Libraries often annotate an optional string as `str`, and "null" is rarely meant as text.
        if value is None and (self.is_optional or self.annotation is str):
            return None
        if self.is_scalar:
            return self._convert_scalar(value, text)
        try:
            return self._validate_value(value)
        except ValidationError as error:
            with contextlib.suppress(ValidationError):  # Such as a Path that is all digits.
                return self._validate_value(text)
            raise ValueError(_describe_validation_error(error, self.annotation)) from None

    def _convert_scalar(self, value: Any, text: str) -> Any:
        if self.annotation is str:
            return value if isinstance(value, str) else text
        if self.annotation is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if not isinstance(value, int | float if self.annotation is float else int):
            raise ValueError(f"it takes {self.name} values")
        return value

    def _validate_value(self, value: Any) -> Any:
        origin = typing.get_origin(self.annotation) or self.annotation
        if origin is np.ndarray or origin is np.typing.NDArray:
            return np.array(value)
        if type(value) in (list, tuple) and type(self.default) in (list, tuple):
            value = type(self.default)(value)
        # Pydantic converts an Iterable to an iterator, which can be read only once.
        if origin is not Any and origin is not Iterable:
            # It has no schema for an arbitrary class, or for a name that cannot be resolved.
            with contextlib.suppress(PydanticUserError):
                return TypeAdapter(self.annotation).validate_python(value)
        return value


def _evaluate_annotation(annotation: Any, owner: Any) -> Any:
    """Resolve a postponed annotation. A missing or unresolvable one becomes `Any`."""
    if annotation is inspect.Parameter.empty:
        return Any
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        function = inspect.unwrap(owner.__init__ if inspect.isclass(owner) else owner)
        module = sys.modules.get(getattr(owner, "__module__", ""))
        namespace = vars(typing) | getattr(module, "__dict__", {})
        namespace |= getattr(function, "__globals__", {})
        try:
            annotation = typing.evaluate_forward_ref(ForwardRef(annotation), globals=namespace)
        except Exception:  # For example, a name that is imported only under TYPE_CHECKING.
            return Any
    return annotation.__value__ if isinstance(annotation, typing.TypeAliasType) else annotation


def _infer_type_from_default(default: Any) -> Any:
    # Any string would be truthy, so a boolean is checked even if it has no annotation.
    if isinstance(default, bool) or get_record_fields(default) is not None:
        return type(default)
    # A non-empty default string, such as "auto", is often an alternative to a number.
    if isinstance(default, str) and not default:
        return str
    return Any


def _describe_validation_error(error: ValidationError, annotation: Any) -> str:
    expected = f"expected {inspect.formatannotation(annotation)}"
    failure = error.errors()[0]
    if isinstance(annotation, types.UnionType):  # Each member has an error of its own.
        return expected
    location = "".join(f"[{key!r}]" for key in failure["loc"] if key != "[key]")
    reason = failure["msg"].removeprefix("Input ")
    return f"{expected}, so the value{location} {reason}"
