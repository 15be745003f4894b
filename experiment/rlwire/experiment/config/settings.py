"""The one definition of each run setting: its name, type, range, default and help.

The command-line flags, the Python keywords, a study's keys and the `settings` in experiment.json
all follow from these fields, so a new setting is one new field. This module is imported by
`rlwire --help`, and so uses neither Pydantic nor NumPy. `validation.py` validates them.
"""

# ruff: noqa: RUF009

import inspect
from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from rlwire.glue.limits import MAX_COPIES, MAX_LANES, MAX_SECONDS, MAX_SEED
from rlwire.glue.transport.address import DEFAULT_TIMEOUT, DEFAULT_WAIT

MAX_COUNT = 10**15
MAX_RUNS = 100_000
MAX_WORKERS = 1_024


def _define_setting(default: Any, help: str, metavar: str | None = None, *bounds: float) -> Any:
    """Return a setting's field.

    Args:
        default: Its default value.
        help: Its description in `--help`.
        metavar: The placeholder for its value in `--help`.
        *bounds: The minimum and the maximum of a number.
    """
    return field(default=default, metadata={"help": help, "metavar": metavar, "bounds": bounds})


def _define_count(
    default: int | None, help: str, minimum: int = 1, maximum: int = MAX_COUNT
) -> Any:
    return _define_setting(default, help, "N", minimum, maximum)


def _define_duration(default: float, help: str, minimum: float = 0) -> Any:
    return _define_setting(default, help, "SECONDS", minimum, MAX_SECONDS)


@dataclass
class BudgetFields:
    """A run's budget and an episode's step limit. The task decides any that is None."""

    episodes: int | None = _define_count(None, "Episodes in each run. [default: 100]")
    steps: int | None = _define_count(
        None, "Steps in each run, instead of --episodes. 0 only evaluates."
    )
    max_steps: int | None = _define_count(None, "Truncate each episode after N steps.")


@dataclass
class ExperimentFields(BudgetFields):
    """The settings that determine the rows, together with the agent and the environment."""

    runs: int = _define_count(
        10,
        "Number of independent runs. With --load, the default is the saved number.",
        maximum=MAX_RUNS,
    )
    seed: int = _define_count(0, "Seed from which every run's seeds are derived.", 0, MAX_SEED)
    num_envs: int = _define_count(
        1, "Copies of the environment in each run, for sb3: or a script.", maximum=MAX_COPIES
    )
    checkpoints: int = _define_count(
        50, "Number of times to log a continuing task's metrics.", 0, 100_000
    )
    log_every: int | Literal["episode"] | None = _define_setting(
        None,
        "Write logged metrics every N steps, or every episode. [default: a growing interval]",
        "N|episode",
        1,
        MAX_COUNT,
    )
    evaluate: int = _define_count(
        0, "Greedy episodes, with learning off, at the end of each run.", 0, 1_000_000
    )
    evaluate_every: int | None = _define_count(None, "Also evaluate after every N episodes.")
    evaluate_steps: int | None = _define_count(None, "Also evaluate after every N steps.")
    evaluate_only: bool = _define_setting(False, "Evaluate without training.")
    save_agents: bool = _define_setting(False, "Save each run's final agent.")
    record: bool = _define_setting(False, "Save every transition.")
    load: str | None = _define_setting(
        None, "Start from the agents saved in this results directory.", "DIR"
    )
    dataset: str | None = _define_setting(
        None, "First learn from these recorded transitions.", "DIR|minari:ID"
    )


@dataclass
class ConnectionFields:
    """How a client connects to a server."""

    timeout: float = _define_duration(DEFAULT_TIMEOUT, "Timeout for each response or step.", 0.001)
    wait: float = _define_duration(DEFAULT_WAIT, "Timeout for a server to start or restart.")
    token_file: Path | None = _define_setting(
        None, "File that contains the access token. [default: $RLWIRE_TOKEN]", "FILE"
    )
    tls_ca: Path | None = _define_setting(None, "Trust servers with this certificate.", "FILE")
    insecure: bool = _define_setting(False, "Allow connections without TLS or a token.")
    transport: Literal["auto", "grpc"] = _define_setting(
        "auto", "With grpc, steps never use the faster local channel.", "auto|grpc"
    )


@dataclass
class ExecutionFields(ConnectionFields):
    """How the runs are executed. None of these settings changes the rows."""

    spawn: bool = _define_setting(
        False, "Start one server for the agent and one for the environment."
    )
    link: Literal["auto", "in-process", "hosted", "direct", "relay"] = _define_setting(
        "auto", "Where the loop runs: auto, in-process, hosted, direct or relay.", "LINK"
    )
    lanes: int | None = _define_count(
        None, "Runs in each session. [default: by their size]", maximum=MAX_LANES
    )
    workers: int | None = _define_count(
        None, "Sessions that run at once. [default: one for each core]", maximum=MAX_WORKERS
    )
    dask: Any = _define_setting(None, "Run on this Dask scheduler's workers.", "ADDRESS")
    snapshot_seconds: float = _define_duration(60.0, "Interval between snapshots. 0 disables them.")
    tensorboard: bool = _define_setting(False, "Write returns and metrics for TensorBoard.")
    debug: bool = _define_setting(
        False, "Execute one run in this process, for breakpoint() and tracebacks."
    )
    in_process: bool = _define_setting(
        False, "Run your Python code in this process, one run at a time, without isolation."
    )
    trust: bool = _define_setting(
        False, "Run the code that another user's results directory names."
    )
    progress: bool = _define_setting(True, "Show a progress bar on a terminal.")
    picture: bool = _define_setting(True, "Plot learning-curve.png at the end.")


def _get_field_names(group: type[Any]) -> tuple[str, ...]:
    return tuple(setting.name for setting in fields(group))


BUDGET = _get_field_names(BudgetFields)
EXPERIMENT = _get_field_names(ExperimentFields)
CONNECTION = _get_field_names(ConnectionFields)
EXECUTION = _get_field_names(ExecutionFields)
LAUNCH = ("spawn", *CONNECTION)  # The keywords of `Stepper` and the Gymnasium clients.
FIELDS = {
    setting.name: setting for setting in (*fields(ExperimentFields), *fields(ExecutionFields))
}


def describe_setting(setting: Field[Any]) -> str:
    """Return the setting's help text, with its default if that is a number or a string."""
    default = setting.default
    help_text = str(setting.metadata["help"])
    if default is None or isinstance(default, bool):
        return help_text
    default_text = f"{default:g}" if isinstance(default, float) else default
    return f"{help_text} [default: {default_text}]"


def with_keywords[Function: Callable[..., Any]](*names: str) -> Callable[[Function], Function]:
    """Return a decorator that makes `help()` show the settings `names` instead of `**keywords`."""

    def decorate_function(function: Function) -> Function:
        descriptions = "".join(f"\n    {name}: {describe_setting(FIELDS[name])}" for name in names)
        function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\nSettings:{descriptions}"
        parameters = ((name, FIELDS[name].type, FIELDS[name].default) for name in names)
        return add_parameters(function, parameters)

    return decorate_function


def add_parameters[Function: Callable[..., Any]](
    function: Function, new_parameters: Iterable[tuple[str, Any, Any]]
) -> Function:
    """Replace `**keywords` in the signature of `function` with keyword-only parameters.

    Args:
        function: The function whose signature changes.
        new_parameters: The name, annotation and default of each parameter.
    """
    signature = inspect.signature(function)
    parameters = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    parameters += [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default
        )
        for name, annotation, default in new_parameters
    ]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function
