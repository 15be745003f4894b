"""A simulator on the line protocol that sleeps 5 ms a step. It connects to a port, if given."""

import json
import socket
import sys
import time

requests = sys.stdin
responses = sys.stdout
if len(sys.argv) > 1:
    connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
    requests = connection.makefile("r")
    responses = connection.makefile("w")
for request in map(json.loads, requests):
    if "action" in request:
        time.sleep(0.005)
    response = (
        {"observations": 1, "actions": 2} if "open" in request else {"observation": 0, "reward": 0}
    )
    print(json.dumps(response), file=responses, flush=True)
