"""Child processes that connect to a test's own port as another user."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

OTHER_USER_ID = 65_534

requires_root_on_linux = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0,
    reason="only root on Linux can start a process as another user",
)

# The child imports its modules first, since the other user may be unable to read them.
_CLIENT = f"""
import encodings.idna, os, socket, sys
os.setuid({OTHER_USER_ID})
connection = socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=60)
connection.sendall(bytes.fromhex(sys.argv[3]))
print("connected", flush=True)
try:
    print(connection.recv(65536).hex())
except ConnectionResetError:
    print()
"""


@contextmanager
def connect_as_other_user(host, port, greeting=b""):
    """Connect and send `greeting`. Yield a function that returns the first bytes received."""
    command = [sys.executable, "-IS", "-c", _CLIENT, host, str(port), greeting.hex()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        try:
            assert client.stdout.readline() == "connected\n"
            yield lambda: bytes.fromhex(client.stdout.readline())
        finally:
            client.kill()
