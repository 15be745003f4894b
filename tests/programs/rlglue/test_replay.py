"""`rlwire glue` reproduces traffic recorded between RL-Glue 3.04 and its codecs, byte for byte."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from programs.commands import open_factory
from programs.rlglue.fake_programs import Connection, pack_frame

from rlwire.glue.transport.address import ClientOptions
from rlwire.programs.rlglue.experiment_server import serve_experiment
from rlwire.programs.rlglue.frames import Code
from rlwire.programs.rlglue.pair import RlGluePair
from rlwire.programs.rlglue.ports import claim_port

CLIENT_OPTIONS = ClientOptions(timeout=30)


def load_traffic(name):
    return json.loads((Path(__file__).parent / "traffic" / f"{name}.json").read_text())


def replay_traffic(port, entries, byte_by_byte=False):
    """Send what the programs sent, and assert that rlwire sends what `rl_glue` sent."""
    connections = {}
    with ExitStack() as stack:
        for entry in entries:
            role = entry["role"]
            recorded_bytes = bytes.fromhex(entry["hex"])
            if role not in connections:
                connections[role] = stack.enter_context(closing(Connection(port)))
            if entry["direction"] == "from_glue":
                if recorded_bytes == pack_frame(Code.terminate):
                    connections["experiment"].close()
                frame = connections[role].read_frame()
                assert pack_frame(*frame) == recorded_bytes, entry["meaning"]
            elif byte_by_byte:
                for byte in recorded_bytes:
                    connections[role].send(bytes([byte]))
                    time.sleep(1e-4)
            else:
                connections[role].send(recorded_bytes)
        assert connections["env"].read_frame() is None
        assert connections["agent"].read_frame() is None


def serve_and_close(port, pair):
    with pair:
        serve_experiment(port, pair, CLIENT_OPTIONS)
    port.release_role(Code.experiment)


@pytest.mark.parametrize("byte_by_byte", [False, True])
@pytest.mark.parametrize(
    ("session", "shutdown"),
    [
        ("session_c", None),
        ("split_calls_java", None),
        ("split_calls_java", "shutdown_java"),
        ("session_c", "shutdown_py2"),
    ],
)
def test_server_reproduces_recorded_traffic(session, shutdown, byte_by_byte):
    entries = load_traffic(session)
    if shutdown:
        entries[-4:] = load_traffic(shutdown)
    port = claim_port(0, Code.experiment, CLIENT_OPTIONS)
    pair = RlGluePair(
        open_factory("agent", f"rlglue:{port.number}", timeout=30),
        open_factory("environment", f"rlglue:{port.number}", timeout=30),
        agent_options={},
        environment_options={},
        seed=0,
        notify=print,
    )
    with ThreadPoolExecutor() as executor:
        server = executor.submit(serve_and_close, port, pair)
        replay_traffic(port.number, entries, byte_by_byte)
        server.result()


@pytest.mark.slow
def test_command_reproduces_recorded_traffic_and_exits(serve):
    glue = serve("glue", env={"RLGLUE_PORT": "0"})
    replay_traffic(glue.address.rpartition(":")[2], load_traffic("session_c"))
    assert glue.process.wait(30) == 0
