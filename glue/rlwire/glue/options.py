"""Converts option values to and from text, and validates them against typed models."""

import ast
import dataclasses
import functools
import json
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from rlwire.glue.errors import OptionError, format_suggestion

OptionTexts = Mapping[str, str]

_LITERAL_NAMES = {"true", "false", "null", "NaN", "Infinity", "True", "False", "None"}
_LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_SCALAR_TYPE_NAMES = {int: "integer", float: "number", bool: "true|false"}


class StrictModel(BaseModel):
    """Rejects unknown keys, and booleans in numeric fields, which Pydantic reads as 0 and 1."""

    # A process uses few of the models that it imports, so each validator is built on first use.
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool):
            expected = _format_type_name(cls.model_fields[info.field_name or ""].annotation)
            if "true|false" not in expected:
                raise ValueError(f"it takes {expected}, not true or false")
        return value


class Options(StrictModel):
    """The options of a built-in component. A default of None is derived from the task."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _parse_auto(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str) and value == "auto":
            field = cls.model_fields[info.field_name or ""]
            if field.default is None and _format_default(field) == "auto":
                return None
        return value

    def format_values(self) -> dict[str, str]:
        """Return each option's value as text, keyed by the option's public name."""
        return format_options(self.model_dump(mode="json", by_alias=True))


class OptionInfo(NamedTuple):
    """One option's documentation, as `rlwire list` and `Describe` show it."""

    name: str
    type: str
    default: str
    meaning: str


def parse_option(text: str) -> Any:
    """Parse JSON or a Python literal (`False`, `.5`, `3,5`) into JSON's types.

    Any other `text` is returned unchanged.
    """
    if text.isidentifier() and text not in _LITERAL_NAMES:  # Common, and slow to reject below.
        return text
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        pass
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except _LITERAL_ERRORS:
        return text


def parse_python_option(text: str) -> Any:
    """Parse like `parse_option`, but preserve tuples, sets and non-string keys.

    A sequence with no brackets, such as `3,5`, is a list.
    """
    if not text.lstrip().startswith(("[", "{", "(", "set()")):
        return parse_option(text)
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        pass
    try:
        return ast.literal_eval(text.strip())
    except _LITERAL_ERRORS:
        return text


def format_option(value: Any) -> str:
    """Return the text that `parse_option` converts to `value`.

    A value with no JSON form, such as a set, is formatted as a Python literal.
    """
    if isinstance(value, str) and parse_option(value) == value:
        return value
    builtin_value = _convert_to_builtin_types(value)
    try:
        return json.dumps(builtin_value, ensure_ascii=False)
    except TypeError:
        return _format_python_literal(builtin_value)


def format_python_option(value: Any) -> str:
    """Return the text that `parse_python_option` converts to `value`: JSON, if that is exact."""
    builtin_value = _convert_to_builtin_types(value)
    if isinstance(builtin_value, str) and parse_python_option(builtin_value) != builtin_value:
        return json.dumps(builtin_value, ensure_ascii=False)
    if _is_json_exact(builtin_value):
        return format_option(builtin_value)
    return _format_python_literal(builtin_value)


def parse_options(texts: OptionTexts) -> dict[str, Any]:
    """Apply `parse_option` to each value of `texts`."""
    return {name: parse_option(text) for name, text in texts.items()}


def format_options(values: Mapping[str, Any]) -> dict[str, str]:
    """Apply `format_option` to each of `values`."""
    return {name: format_option(value) for name, value in values.items()}


def format_python_options(values: Mapping[str, Any]) -> dict[str, str]:
    """Apply `format_python_option` to each of `values`, for a component written in Python."""
    return {name: format_python_option(value) for name, value in values.items()}


def get_record_fields(value: Any) -> dict[str, Any] | None:
    """Return the constructor arguments of a dataclass or Pydantic instance, or else None."""
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return {field.name: getattr(value, field.name) for field in fields if field.init}
    return None


def _convert_to_builtin_types(value: Any) -> Any:
    """Replace arrays with lists, paths with strings, and dataclass instances with dicts."""
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's scalars and arrays.
        return _convert_to_builtin_types(value.tolist())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {
            _convert_to_builtin_types(key): _convert_to_builtin_types(item)
            for key, item in value.items()
        }
    for container_type in (list, tuple, set):
        if isinstance(value, container_type):
            return container_type(map(_convert_to_builtin_types, value))
    if (fields := get_record_fields(value)) is not None:
        return _convert_to_builtin_types(fields)
    raise OptionError(
        f"an option cannot be a {type(value).__name__}. Expected a number, a string, a boolean, "
        "None, a path, or a list, tuple, set, dict or dataclass of those."
    )


def _is_json_exact(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json_exact(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_json_exact, value))
    return not isinstance(value, tuple | set)


def _format_python_literal(value: Any) -> str:
    """Like `repr`, but deterministic for sets, and readable by `ast.literal_eval` for infinity."""
    if isinstance(value, dict):
        entries = (
            f"{_format_python_literal(key)}: {_format_python_literal(item)}"
            for key, item in value.items()
        )
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_python_literal, value)) + "]"
    if isinstance(value, tuple):
        suffix = ",)" if len(value) == 1 else ")"
        return "(" + ", ".join(map(_format_python_literal, value)) + suffix
    if isinstance(value, set):
        return (
            "{" + ", ".join(sorted(map(_format_python_literal, value))) + "}" if value else "set()"
        )
    if value != value:
        raise OptionError("an option cannot hold NaN beside tuples, sets or non-string keys.")
    # The round trip through JSON converts members of an IntEnum or a StrEnum to their values.
    scalar = json.loads(json.dumps(value))
    return repr(scalar).replace("inf", "1e999") if isinstance(scalar, float) else repr(scalar)


def get_option_names(model: type[BaseModel]) -> list[str]:
    """Return the public name of each of `model`'s fields."""
    return [field.alias or name for name, field in model.model_fields.items()]


def validate[Validated: BaseModel](
    model: type[Validated], values: Mapping[str, Any], owner: str, others: Iterable[str] = ()
) -> Validated:
    """Validate `values` against `model`.

    Args:
        model: The Pydantic model that declares the options.
        values: The parsed value of each user-specified option.
        owner: The name of the component, for error messages.
        others: Further option names to suggest for a misspelled one.

    Raises:
        OptionError: If an option is unknown, missing or invalid.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        failures = error.errors()
    # A union reports an error for each of its members. The one about a range is the most useful.
    failure = min(failures, key=lambda details: details["type"].endswith(("_type", "_parsing")))
    reason = failure["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if not failure["loc"]:
        raise OptionError(f"{owner}: {reason}.")
    name = str(failure["loc"][0])
    if failure["type"] == "extra_forbidden":
        suggestion = format_suggestion(name, [*get_option_names(model), *others])
        raise OptionError(f"{owner} has no option {name!r}. {suggestion}")
    if failure["type"] == "missing":
        raise OptionError(f"{owner} needs the option {name}.")
    actual = format_option(values[name])[:80]
    if failure["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", failure["ctx"]["expected"])
        suggestion = format_suggestion(actual, choices)
        raise OptionError(f"{owner} cannot take {name}={actual}. {suggestion}")
    reason = re.sub(r"^should", "it should", reason)
    raise OptionError(f"{owner} cannot take {name}={actual}: {reason}.")


@functools.cache
def describe_options(model: type[BaseModel]) -> tuple[OptionInfo, ...]:
    """Return the documentation of each of `model`'s fields."""
    return tuple(
        OptionInfo(
            field.alias or name,
            _format_type_name(field.annotation),
            _format_default(field),
            field.description or "",
        )
        for name, field in model.model_fields.items()
    )


def _format_default(field: FieldInfo) -> str:
    """Return the text that selects the default: `auto` for None, unless `auto` is a value too."""
    if field.default is None and "auto" not in re.split(
        r"\W+", _format_type_name(field.annotation)
    ):
        return "auto"
    return format_option(field.default)


def _format_type_name(annotation: Any) -> str:
    """Return the name of an option's type as the manual shows it, such as `list of integer`."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Literal:
        return "|".join(map(str, arguments))
    if origin is typing.Annotated:
        return _format_type_name(arguments[0])
    if origin is types.UnionType:
        members = (member for member in arguments if member is not types.NoneType)
        return " or ".join(map(_format_type_name, members))
    if origin in (list, tuple):
        return f"list of {_format_type_name(arguments[0])}"
    return _SCALAR_TYPE_NAMES.get(annotation, "text")
