"""The commands and specs of the fake programs."""

import shlex
import sys
from pathlib import Path

from rlwire.glue.transport.address import ClientOptions
from rlwire.programs.factories import create_pool, create_program_factory
from rlwire.programs.spec import ProgramSpec

LINE_PROGRAMS = Path(__file__).parent / "lines/fake_programs.py"
RLGLUE_PROGRAMS = Path(__file__).parent / "rlglue/fake_programs.py"


def get_line_command(name, *arguments):
    return [sys.executable, "-IS", str(LINE_PROGRAMS), name, *map(str, arguments)]


def get_pipe_spec(name):
    return "pipe:" + shlex.join(get_line_command(name))


def get_rlglue_command_spec(name, *arguments):
    command = [sys.executable, "-IS", str(RLGLUE_PROGRAMS), name, *arguments]
    return "rlglue:cmd:" + shlex.join(command)


def open_pool(role, spec, **client_options):
    return create_pool(ProgramSpec.parse(role, spec), ClientOptions(**client_options))


def open_factory(role, spec, broker=None, **client_options):
    options = ClientOptions(**client_options)
    return create_program_factory(ProgramSpec.parse(role, spec), options, broker=broker)


def list_replica_pids():
    """Return the ID of each process that has created a `replica-PID` file."""
    return [int(file.name.removeprefix("replica-")) for file in Path().glob("replica-*")]
