"""The commands in the documented systemd unit and Containerfile, run without their supervisors."""

import json
import re
import shlex
import subprocess

import pytest

from support import ROOT, run_cli

PAGE_TEXT = (ROOT / "docs/how-to/deploy-a-server.md").read_text("utf-8").replace("\\\n", "")


def read_directive(prefix):
    """Return the rest of the line, with the working directory and a free loopback port."""
    value = re.search(f"^{prefix}(.*)", PAGE_TEXT, re.MULTILINE)[1]
    return re.sub("%d|/run/secrets", ".", value).replace("0.0.0.0:5001", "127.0.0.1:0")


def test_unit_and_containerfile_start_the_same_server():
    unit_command = shlex.split(read_directive("ExecStart=/opt/rlwire/bin/"))
    assert unit_command == json.loads(read_directive("ENTRYPOINT "))


@pytest.mark.slow
def test_health_check_succeeds_until_sigterm_stops_the_server(serve):
    credential_commands = re.search(r"```sh\n(.*?)```", PAGE_TEXT, re.DOTALL)[1]
    subprocess.run(["bash", "-ec", credential_commands], check=True)
    server = serve(*json.loads(read_directive("ENTRYPOINT "))[1:])
    port = server.address.rpartition(":")[2]
    health_command = json.loads(read_directive("HEALTHCHECK .* CMD ").replace("5001", port))

    assert run_cli(*health_command[1:]).returncode == 0
    server.process.terminate()
    assert server.process.wait(timeout=30) == 0
    assert run_cli(*health_command[1:]).returncode == 1
