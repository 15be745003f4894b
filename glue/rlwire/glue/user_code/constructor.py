"""Calls a user's class or function, whose parameters are the component's options."""

import contextlib
import copy
import inspect
import json
import keyword
from annotationlib import Format
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.interfaces import Capability
from rlwire.glue.options import (
    OptionInfo,
    OptionTexts,
    format_option,
    format_python_option,
    get_record_fields,
    parse_python_option,
)
from rlwire.glue.registry import get_summary_line
from rlwire.glue.user_code.annotations import ParameterType
from rlwire.glue.user_code.loading import translate_user_errors

# The arguments that rlwire can supply, by parameter name. Each is computed only if it is used.
Supplies = Mapping[str, Callable[[], Any]]

_VARIADIC_KINDS = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


def get_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of `function`. One with no signature is assumed to take any keyword."""
    try:  # In the default format, a type imported under TYPE_CHECKING raises NameError.
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        return list(signature.parameters.values())
    except ValueError:  # Compiled code may have no signature.
        return [inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)]


class UserConstructor:
    """Constructs one run's agent or environment from option texts and supplied arguments.

    An option named `config.alpha` sets a field of the dataclass, Pydantic model or dict that the
    parameter `config` receives.

    Args:
        target: The user's class or function.
        name: Its name in error messages.
        supply: Parameter names that rlwire always supplies, and that are never options.
        defaults: Defaults that replace those in the signature, or that add options to it.
        offer: Parameter names that rlwire supplies unless the user sets them, or their default is
            data other than None.

    Attributes:
        parameters: The parameters that are options, by option name.
        supplied: The names of the parameters that rlwire supplies.
    """

    repeatable = True
    stationary = False  # The value of `Task.stationary`, for a constructor of environments.

    def __init__(
        self,
        target: Callable[..., Any],
        name: str,
        supply: Collection[str] = (),
        defaults: Mapping[str, Any] | None = None,
        offer: Collection[str] = (),
    ) -> None:
        if not callable(target):
            raise OptionError(
                f"{name} is an instance of {type(target).__name__}. Name a class or a function: "
                "each run needs a new instance."
            )
        self.target = target
        self.name = name
        self._reserved_names = supply
        self._offered_names = offer
        self.unwrapped: Any = getattr(target, "func", target)  # What a functools.partial calls.
        self.summary = get_summary_line(self.unwrapped)
        self.isolated = getattr(self.unwrapped, "shareable", False) is not True
        if getattr(self.unwrapped, "repeatable", True) is False:
            self.repeatable = False

        signature = get_parameters(target)
        self._accepts_any_keyword = any(item.kind == item.VAR_KEYWORD for item in signature)
        named = [parameter for parameter in signature if parameter.kind not in _VARIADIC_KINDS]
        self.supplied = [parameter.name for parameter in named if parameter.name in supply]
        self.parameters = {
            _get_option_name(parameter.name): parameter
            for parameter in named
            if parameter.name not in supply
        }
        for key, default in (defaults or {}).items():
            option = _get_option_name(key)
            undeclared = inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY)
            self.parameters[option] = self.parameters.get(option, undeclared).replace(
                default=default
            )

        self._types: dict[str, ParameterType] = {}
        self._default_texts = {}
        for option, parameter in self.parameters.items():
            # A default that is missing, or that is not plain data, cannot be recorded.
            if _is_json_serializable(parameter.default):
                self._default_texts[option] = format_option(parameter.default)
        for option in offer:
            if option in self.parameters and self._default_texts.get(option, "null") == "null":
                self.supplied.append(option)
                self._default_texts.pop(option, None)

    def get_capabilities(self) -> frozenset[Capability]:
        """Return the capabilities that are known before an instance exists."""
        return frozenset()

    def make(self, options: OptionTexts, supplies: Supplies) -> Any:
        """Construct a new instance."""
        return self.target(**self.build_arguments(options, supplies))

    def describe_options(self) -> tuple[OptionInfo, ...]:
        """Return the name, type and default of each option."""
        return tuple(self._iterate_option_infos())

    def get_effective_options(self, options: OptionTexts) -> OptionTexts:
        """Return the effective options: the defaults, overridden by the user-specified ones."""
        effective = dict(self._default_texts)
        keywords = self.convert_options(options)
        for key, text in options.items():
            option = _get_option_name(key)
            parameter = self.parameters.get(option)
            if parameter and self._get_type(option).is_scalar:
                effective[option] = format_option(keywords[parameter.name])
            else:  # The converted value may be an object with no text form.
                effective[option] = format_option(parse_python_option(text))
        return effective

    def convert_options(self, options: OptionTexts) -> dict[str, Any]:
        """Convert `options` to new keyword arguments. Required ones may still be missing."""
        keywords = {}
        texts: dict[str, str] = {}
        field_texts: dict[str, dict[str, str]] = {}
        for key, text in options.items():
            prefix, _, field = key.partition(".")
            option = _get_option_name(prefix)
            if key in self._reserved_names:
                raise OptionError(f"{self.name} gets its {key} from rlwire, not from an option.")
            if option not in self.parameters:
                if not self._accepts_any_keyword:
                    suggestion = format_suggestion(key, self.parameters)
                    raise OptionError(f"{self.name} has no option {key!r:.80}. {suggestion}")
                keywords[key] = parse_python_option(text)
            elif field:
                field_texts.setdefault(option, {})[field] = text
            elif option in texts:
                raise OptionError(f"{self.name} was given {option} twice.")
            else:
                texts[option] = text
        for option in texts | field_texts:
            value = self._build_value(option, texts.get(option), field_texts.get(option, {}))
            keywords[self.parameters[option].name] = value
        for option, parameter in self.parameters.items():
            is_missing = parameter.default is parameter.empty and parameter.name not in keywords
            if is_missing and option not in self.supplied and self._get_type(option).record_class:
                # `check_required_options` reports a missing field.
                with contextlib.suppress(OptionError):
                    keywords[parameter.name] = self._build_record(option, {})
        return keywords

    def check_required_options(self, options: OptionTexts) -> None:
        """Raise OptionError unless each parameter has a default, an option or a supplied value."""
        provided = {*self.convert_options(options), *self.supplied}
        for option, parameter in self.parameters.items():
            if parameter.default is parameter.empty and parameter.name not in provided:
                if self._get_type(option).record_class:
                    self._build_record(option, {})  # Raises an error that names the field.
                message = f"{self.name} needs the option {option}."
                if self._reserved_names:
                    names = ", ".join([*self._reserved_names, *self._offered_names])
                    message += f" rlwire itself supplies {names}."
                raise OptionError(message)

    def build_arguments(self, options: OptionTexts, supplies: Supplies) -> dict[str, Any]:
        """Return all the keyword arguments of one call to the target."""
        arguments = self.convert_options(options)
        for name in self.supplied:
            if name not in arguments:
                arguments[name] = supplies[name]()
        return arguments

    def _convert_text(self, option: str, text: str) -> Any:
        try:
            return self._get_type(option).convert_text(text)
        except ValueError as error:
            raise OptionError(f"{self.name} cannot take {option}={text:.80}: {error}.") from None

    def _get_type(self, option: str) -> ParameterType:
        if option not in self._types:
            parameter = self.parameters[option]
            self._types[option] = ParameterType.from_parameter(parameter, self.unwrapped)
        return self._types[option]

    def _build_value(self, option: str, text: str | None, field_texts: OptionTexts) -> Any:
        """Combine the `text` of an option with the texts of its dotted fields."""
        parameter_type = self._get_type(option)
        if parameter_type.record_class:
            fields = {} if text is None else parse_python_option(text)
            if isinstance(fields, dict):
                texts = {str(key): format_python_option(item) for key, item in fields.items()}
                return self._build_record(option, texts | dict(field_texts))
            if fields is not None or field_texts or not parameter_type.is_optional:
                raise OptionError(
                    f"{self.name} cannot take {option}={text:.80}: expected a dict of the fields "
                    f"of {parameter_type.record_class.__name__}, or options named {option}.FIELD."
                )
            return None
        if text is not None and not field_texts:
            return self._convert_text(option, text)
        base = parameter_type.default if text is None else parse_python_option(text)
        if base is None or base is inspect.Parameter.empty:
            base = {}
        if parameter_type.is_scalar or not isinstance(base, dict):
            name = f"{option}.{next(iter(field_texts))}"
            raise OptionError(
                f"{self.name} has no option {name!r:.80}: {option} is not a dataclass or a dict."
            )
        merged = _merge_fields(base, field_texts)
        return self._convert_text(option, format_python_option(merged))

    def _create_record_constructor(self, option: str) -> UserConstructor | None:
        parameter_type = self._get_type(option)
        if not parameter_type.record_class:
            return None
        defaults = get_record_fields(parameter_type.default)
        name = f"{self.name}'s {option}"
        return UserConstructor(parameter_type.record_class, name, defaults=defaults)

    def _build_record(self, option: str, field_texts: OptionTexts) -> Any:
        constructor = self._create_record_constructor(option)
        assert constructor is not None
        constructor.check_required_options(field_texts)
        # Runs must not share the mutable fields of the default instance.
        defaults = copy.deepcopy(get_record_fields(self.parameters[option].default)) or {}
        with translate_user_errors(constructor.name):
            return constructor.target(**defaults | constructor.build_arguments(field_texts, {}))

    def _iterate_option_infos(self, enclosing: tuple[Any, ...] = ()) -> Iterator[OptionInfo]:
        """`enclosing` holds the record classes being described, which ends a recursive type."""
        for option in self.parameters:
            if option in self.supplied:
                continue
            record = self._create_record_constructor(option)
            if record and record.target not in enclosing:
                for field in record._iterate_option_infos((*enclosing, record.target)):
                    yield field._replace(name=f"{option}.{field.name}")
            else:
                default = self._default_texts.get(option, "")
                yield OptionInfo(option, self._get_type(option).name, default, "")


def _merge_fields(base: Mapping[Any, Any], field_texts: OptionTexts) -> dict[Any, Any]:
    """Return a copy of `base` in which each dotted key of `field_texts` is set."""
    merged = dict(base)
    for key, text in field_texts.items():
        prefix, _, field = key.partition(".")
        if field:
            nested = merged.get(prefix)
            merged[prefix] = _merge_fields(
                nested if isinstance(nested, dict) else {}, {field: text}
            )
        else:
            merged[key] = parse_python_option(text)
    return merged


def _is_json_serializable(value: Any) -> bool:
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        json.dumps(value, default=lambda array: array.tolist())
        return True
    return False


def _get_option_name(parameter_name: str) -> str:
    """Return the option that sets a parameter: `lambda` for `lambda_`."""
    stripped = parameter_name.removesuffix("_")
    return stripped if keyword.iskeyword(stripped) else parameter_name
