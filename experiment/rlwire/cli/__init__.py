"""The command line: a thin layer. Each command imports what it needs only when it runs."""

import gc
import io
import math
import os
import signal
import sys
import time
from typing import Annotated, Any, NoReturn

import typer

from rlwire.cli import check, export, glue, report, reproduce, run, serve
from rlwire.cli.help_topics import TopicCommand
from rlwire.cli.list import list_builtins
from rlwire.cli.ls import list_results
from rlwire.cli.status import print_status
from rlwire.glue import __version__
from rlwire.glue.errors import RlwireError, format_error

# After an interrupt, each signal is ignored for this long, so that the clean-up can finish. A
# wrapper often forwards a signal that the terminal has also sent. A later one still counts, so
# that the user can stop a clean-up that hangs.
_GRACE_SECONDS = {signal.SIGINT: 1.0, signal.SIGTERM: 10.0}
_INTERRUPTED_STATUS = 130

_last_interrupt_time = -math.inf

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("run", cls=TopicCommand)(run.run_experiment)
app.command("resume", cls=TopicCommand)(run.resume_experiment)
app.command("report")(report.write_report)
app.command("ls")(list_results)
app.command("export")(export.export_policy)
app.command("serve")(serve.serve_policy)
app.command("agent")(serve.agent)
app.command("env")(serve.env)
app.command("status")(print_status)
app.command("list")(list_builtins)
app.command("check")(check.check_component)
app.command("protos")(check.write_protos)
app.command("reproduce")(reproduce.reproduce)
app.command("glue")(glue.glue)


@app.callback(invoke_without_command=True)
def _print_overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Run reinforcement-learning agents against environments, in one process or over gRPC."""
    if version or not context.invoked_subcommand:
        print(f"rlwire {__version__}" if version else context.get_help())
        raise typer.Exit


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its status."""
    signal.signal(signal.SIGTERM, _handle_interrupt)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A background job ignores Ctrl-C.
        signal.signal(signal.SIGINT, _handle_interrupt)
    # Importing the libraries creates many objects and no garbage, so collect less often.
    gc.set_threshold(20_000, 50)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The encoding may lack a label's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(prog_name="rlwire", standalone_mode=False)
    except RlwireError as error:
        # An incomplete experiment has its tracebacks in its results directory.
        if error.traceback and not hasattr(error, "results"):
            print(error.traceback.rstrip(), file=sys.stderr)
        _exit_with_error(format_error(error), 1)
    except KeyboardInterrupt, typer.Abort:
        status = _INTERRUPTED_STATUS
    except OSError as error:
        _exit_with_error(f"{error.filename or 'the system'}: {error.strerror or error}.", 1)
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer's own usage errors have it.
            raise
        _exit_with_error(_format_usage_error(error), 2)
    finally:  # From here on, KeyboardInterrupt would only print a traceback.
        for signal_number in _GRACE_SECONDS:
            signal.signal(signal_number, lambda *_: os._exit(_INTERRUPTED_STATUS))
    sys.exit(status if isinstance(status, int) else 0)


def _handle_interrupt(signal_number: int, frame: object) -> None:
    global _last_interrupt_time
    if time.monotonic() > _last_interrupt_time + _GRACE_SECONDS[signal.Signals(signal_number)]:
        _last_interrupt_time = time.monotonic()
        raise KeyboardInterrupt


def _format_usage_error(error: Any) -> str:
    if getattr(error, "possibilities", None):  # Typer also suggests hidden flags.
        parameters = error.ctx.command.params
        hidden_flags = {name for option in parameters if option.hidden for name in option.opts}
        error.possibilities = [name for name in error.possibilities if name not in hidden_flags]
    return " ".join(error.format_message().split())


def _exit_with_error(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
