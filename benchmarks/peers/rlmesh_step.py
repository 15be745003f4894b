"""RLMesh's client steps a CartPole in another process, with no agent. Prints steps/s.

usage: rlmesh_step.py SECONDS
"""

import socket
import subprocess
import sys
import time

import gymnasium
import rlmesh
from rlmesh.numpy import RemoteEnv

HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 30


def wait_for_server(port: int) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.05)
    sys.exit(f"the server did not listen on port {port} within {START_TIMEOUT_SECONDS} s")


def measure_rate(address: str, seconds: float) -> float:
    env = RemoteEnv(address)
    env.reset(seed=0)
    step_count = 0
    start_time = time.perf_counter()
    while (elapsed_seconds := time.perf_counter() - start_time) < seconds:
        _, _, terminated, truncated, _ = env.step(step_count % 2)
        step_count += 1
        if terminated or truncated:
            env.reset()
    return step_count / elapsed_seconds


def main(seconds: float) -> None:
    with socket.create_server((HOST, 0)) as unused_socket:
        port = unused_socket.getsockname()[1]
    address = f"{HOST}:{port}"
    command = [sys.executable, __file__, "serve", address]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            wait_for_server(port)
            print(round(measure_rate(address, seconds)))
        finally:
            server.kill()


if sys.argv[1] == "serve":
    rlmesh.EnvServer(gymnasium.make("CartPole-v1"), sys.argv[2]).serve()
else:
    main(float(sys.argv[1]))
