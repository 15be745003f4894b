import logging
import re
import subprocess
from contextlib import ExitStack

import pytest
from programs.commands import get_line_command

_RLGLUE_ROLE_CODES = {"agent": 2, "environment": 3}


class _RlGlueConnector(logging.Handler):
    """Connects the next of `programs` whenever a notice says that its role is awaited."""

    def __init__(self):
        super().__init__()
        self.port = None
        self.programs = []

    def emit(self, record):
        notice = record.getMessage()
        if match := re.search(r"RL-Glue (\w+) on .*RLGLUE_PORT=(\d+)", notice):
            self.port = match[2]
        elif not (match := re.search(r"RL-Glue (\w+) on .* to reconnect", notice)):
            return
        role = _RLGLUE_ROLE_CODES[match[1]]
        if program := next((program for program in self.programs if program.role == role), None):
            self.programs.remove(program)
            program.connect(self.port)


@pytest.fixture
def resources():
    """An `ExitStack` that closes after the test."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect_on_demand():
    """connect_on_demand(program, ...) connects RL-Glue programs when this process awaits them."""
    connector = _RlGlueConnector()
    logger = logging.getLogger("rlwire")
    logger.addHandler(connector)
    yield lambda *programs: connector.programs.extend(programs)
    logger.removeHandler(connector)


@pytest.fixture
def start_line_program():
    """start_line_program(name, port) starts a fake program that connects to a `lines:` port."""
    processes = []

    def start_process(name, port):
        processes.append(subprocess.Popen(get_line_command(name, port)))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()
