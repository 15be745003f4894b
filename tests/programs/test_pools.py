"""Pools, the leases that other processes hold on them, and who may connect to a port."""

import multiprocessing
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Client
from pathlib import Path

import numpy as np
import psutil
import pytest
from programs.commands import (
    get_pipe_spec,
    get_rlglue_command_spec,
    list_replica_pids,
    open_factory,
    open_pool,
)
from programs.rlglue.fake_programs import Code, Corridor, pack_frame

from rlwire.glue.errors import (
    OptionError,
    PeerLostError,
    PeerTimeoutError,
    UnsupportedError,
    UserCodeError,
)
from rlwire.glue.transport.address import ClientOptions
from rlwire.programs.broker import Broker, RemotePool
from rlwire.programs.lease import Phase
from rlwire.programs.lines.client import LineClient
from rlwire.programs.spec import ProgramSpec
from support import get_fault_case_spec, wait_until
from support.other_user import connect_as_other_user, requires_root_on_linux

WALK = get_pipe_spec("walk")
LANES = np.zeros(1, np.int32)
RESET = np.ones(1, np.uint8)


class SharedPool:
    """An environment's pool, and a broker through which other processes lease from it."""

    def __init__(self, resources, spec, **client_options):
        self.spec = ProgramSpec.parse("environment", spec)
        self.pool = resources.enter_context(open_pool("environment", spec, **client_options))
        self.port = self.pool.info.port
        self.address = resources.enter_context(Broker({self.spec: self.pool})).address
        self.remote_pool = resources.enter_context(RemotePool(self.address, self.spec))
        self.factory = resources.enter_context(open_factory("environment", spec, self.address))

    @contextmanager
    def start_holder(self, statement):
        """Run `statement` in a new process, with `factory` and `pool` that lease from here."""
        script = f"""if True:
            import os
            from rlwire.programs.broker import *
            from rlwire.programs.factories import *
            from rlwire.programs.lines.client import LineClient
            from rlwire.programs.spec import *

            spec = {self.spec!r}
            address = BrokerAddress(
                {self.address.path!r}, {self.address.key!r}, {self.address.pools!r}
            )
            factory = create_program_factory(spec, ClientOptions(), broker=address)
            pool = factory.pool
            {statement}
        """
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as holder:
            try:
                yield holder
            finally:
                holder.kill()

    def get_holder_phase(self):
        (lease,) = self.pool._leases.values()
        return lease.state.phase[0]


@pytest.fixture
def share_pool(resources):
    return lambda spec, **client_options: SharedPool(resources, spec, **client_options)


@pytest.fixture
def connect_socket(resources):
    """connect_socket(port) returns a socket with which the test acts as a program."""
    return lambda port: resources.enter_context(
        socket.create_connection(("127.0.0.1", port), timeout=60)
    )


def get_program_pid(factory):
    with factory.open({}, [0], [0]) as environment:
        return int(environment.message(0, "pid").split()[1])


@pytest.mark.parametrize("kind", ["pipe", "lines"])
def test_idle_line_program_outlives_killed_holder(share_pool, start_line_program, kind):
    shared = share_pool(WALK if kind == "pipe" else "lines:0")
    if kind == "lines":
        start_line_program("walk", shared.port)
    expected_pid = get_program_pid(shared.factory)
    with shared.start_holder("factory.open({}, [0], [0]); os.kill(os.getpid(), 9)") as holder:
        assert holder.wait() == -signal.SIGKILL
    wait_until(lambda: not shared.pool._leases)
    assert get_program_pid(shared.factory) == expected_pid


def test_busy_pipe_program_ends_with_killed_holder(share_pool):
    shared = share_pool("pipe:sh -c 'read line; touch replica-$$; exec sleep 600'")
    with shared.start_holder("factory.open({}, [0], [0])"):
        (pid,) = wait_until(list_replica_pids)
    wait_until(lambda: not psutil.pid_exists(pid), timeout=10)


def test_rlglue_program_gets_cleanup_after_killed_holder(share_pool):
    shared = share_pool("rlglue:0")
    corridor = Corridor().connect(shared.port)
    with shared.start_holder("factory.open({}, [0], [0]); os.kill(os.getpid(), 9)") as holder:
        holder.wait()
    shared.factory.open({}, [0], [0]).close()
    shared.pool.close()
    assert corridor.wait_for_codes() == [*[Code.env_init, Code.env_cleanup] * 2, Code.terminate]


def test_busy_rlglue_program_is_terminated_after_killed_holder(share_pool, connect_socket):
    shared = share_pool("rlglue:0")
    program = connect_socket(shared.port)
    program.sendall(pack_frame(Code.environment))
    with shared.start_holder("factory.open({}, [0], [0])"):
        assert program.recv(8) == pack_frame(Code.env_init)
    assert program.recv(8) == pack_frame(Code.terminate)


@pytest.mark.parametrize("prefix", [b"", b'{"stale": 1}'], ids=["whole", "newline"])
def test_response_to_killed_holder_is_discarded(share_pool, connect_socket, prefix):
    shared = share_pool("lines:0")
    program = connect_socket(shared.port)
    with shared.start_holder("LineClient(pool, ClientOptions()).send_request({})") as holder:
        program.recv(100)
        program.sendall(prefix)
        expected_phase = Phase.RECEIVING if prefix else Phase.AWAITING
        wait_until(lambda: shared.get_holder_phase() == expected_phase)
    assert holder.returncode == -signal.SIGKILL
    assert shared.pool.count_programs() == 1
    program.sendall(b'{"stale": 1}\n'.removeprefix(prefix))
    with LineClient(shared.remote_pool, ClientOptions()) as client:
        program.sendall(b'{"fresh": 1}\n')
        assert client.send_request({}) == {"fresh": 1}


def test_kill_after_read_releases_program(share_pool, connect_socket):
    shared = share_pool("lines:0", timeout=600)
    program = connect_socket(shared.port)
    statement = (
        "client = LineClient(pool, ClientOptions()); read_into = client._read_into; "
        "client._read_into = lambda buffer: os.kill(os.getpid(), read_into(buffer) and 9); "
        "client.send_request({})"
    )
    with shared.start_holder(statement) as holder:
        program.recv(100)
        program.sendall(b"{}\n")
        assert holder.wait() == -signal.SIGKILL
    wait_until(lambda: not shared.pool._leases, timeout=10)
    assert shared.pool.count_programs() == 1


@pytest.mark.parametrize(
    ("statement", "timeout"),
    [
        ("LineClient(pool, ClientOptions()).send_request({})", 0.1),
        ("c = LineClient(pool, ClientOptions()); c._phase[0] = 2", 600),
    ],
    ids=["no-response", "request-not-sent"],
)
def test_silent_program_is_disconnected_after_killed_holder(
    share_pool, connect_socket, statement, timeout
):
    shared = share_pool("lines:0", timeout=timeout)
    program = connect_socket(shared.port)
    with shared.start_holder(statement):
        program.recv(100)
    assert program.recv(100) == b""


def test_remote_lease_reports_exit_of_program(share_pool):
    shared = share_pool("pipe:sh -c 'read line; echo bad input >&2; exit 3'")
    with pytest.raises(UserCodeError, match=r"exited with status 3 .* ends: bad input"):
        shared.factory.open({}, [0], [0])


def test_remote_lease_closes_input_at_timeout(share_pool):
    shared = share_pool("pipe:sh -c 'read line; echo {}; cat >/dev/null; echo {}'")
    with LineClient(shared.remote_pool, ClientOptions(timeout=0.2, wait=60)) as client:
        client.send_request({})
        with pytest.raises(PeerTimeoutError, match="only after its input was closed"):
            client.send_request({})


def test_closed_broker_is_reported(share_pool):
    shared = share_pool("lines:0")
    shared.pool.close()
    with pytest.raises(PeerLostError, match="has been closed"):
        shared.remote_pool.acquire()


def test_broker_refuses_wrong_key(share_pool):
    process_key = multiprocessing.current_process().authkey
    shared = share_pool(WALK)
    with pytest.raises(multiprocessing.AuthenticationError):
        RemotePool(replace(shared.address, key=b"wrong"), shared.spec).acquire()
    assert multiprocessing.current_process().authkey == process_key


def test_silent_client_does_not_block_broker(share_pool):
    shared = share_pool(WALK)
    with Client(shared.address.path):
        assert psutil.pid_exists(get_program_pid(shared.factory))


def test_program_that_writes_first_is_disconnected(connect_socket):
    notices = []
    with open_pool("agent", "lines:0", timeout=0.3, notify=notices.append) as pool:
        connect_socket(pool.info.port).sendall(b"hello\n")
        with pytest.raises(PeerTimeoutError, match=r"no program connected .* within 0\.3 s"):
            pool.acquire()
    assert "wrote `hello` without a request" in notices[-1]


@pytest.mark.parametrize("prefix", ["pipe:", "rlglue:cmd:"])
@pytest.mark.parametrize("script", ["walk.py", "walk.mjs", "walk.ts"])
def test_edited_program_is_not_started(prefix, script):
    Path(script).write_text("1")
    with open_pool("environment", f"{prefix}cat {script}") as pool:
        Path(script).write_text("2")
        with pytest.raises(OptionError, match="has been edited"):
            pool.acquire()


@pytest.mark.parametrize("spec", [WALK, get_rlglue_command_spec("Corridor")], ids=["pipe", "cmd"])
def test_separate_instance_is_another_replica(spec):
    with (
        open_factory("environment", spec) as factory,
        factory.open({}, [0], [0]) as first,
        factory.open_separate({}, [1], [0]) as second,
    ):
        first.step(LANES, RESET, first.task.actions.zeros(1))
        second.step(LANES, RESET, first.task.actions.zeros(1))
        assert len({program.child.process.pid for program in factory.pool._leases}) == 2


@pytest.mark.parametrize("spec", ["lines:0", "rlglue:0"])
def test_port_has_no_separate_instance(spec):
    with open_factory("environment", spec) as factory, pytest.raises(UnsupportedError):
        factory.open_separate({}, [0], [0])


@pytest.mark.parametrize("kind", ["pipe", "rlglue:cmd", "rlglue"])
@pytest.mark.slow
def test_one_program_serves_every_run_of_user_agent(run, connect_on_demand, kind):
    connect_on_demand(corridor := Corridor())
    spec, options = {
        "pipe": (WALK, {"replicas": 1}),
        "rlglue:cmd": (get_rlglue_command_spec("ConfigurableCorridor"), {}),
        "rlglue": ("rlglue:0", {}),
    }[kind]
    flags = {"runs": 3, "episodes": 1, "max_steps": 2}
    results = run(get_fault_case_spec("ConstantAgent"), spec, env_options=options, **flags)
    assert results.episodes["steps"].tolist() == [2] * 3
    if kind == "rlglue":
        assert corridor.wait_for_codes().count(Code.env_start) == 3
    else:
        (pid,) = list_replica_pids()
        assert not psutil.pid_exists(pid)


ACCESS_CASES = {
    "default": ({}, b"", False),
    "insecure": ({"insecure": True}, b"", True),
    "token": ({"token": "secret"}, b"secret\n", True),
    "wrong-token": ({"token": "secret"}, b"guess\n", False),
}


@requires_root_on_linux
@pytest.mark.parametrize("spec", ["lines:0", "rlglue:0"])
@pytest.mark.parametrize(
    ("options", "greeting", "is_accepted"), ACCESS_CASES.values(), ids=ACCESS_CASES
)
def test_other_user_needs_token_or_insecure(spec, options, greeting, is_accepted):
    if spec == "rlglue:0":
        greeting += pack_frame(Code.agent)
    notices = []
    with (
        open_pool("agent", spec, notify=notices.append, **options) as pool,
        connect_as_other_user("127.0.0.1", pool.info.port, greeting) as receive_bytes,
    ):
        assert pool.count_programs() == int(is_accepted)
        if not is_accepted:
            assert receive_bytes() == b""
            assert "its owner is not this user or root" in notices[-1]


@pytest.mark.parametrize("greeting", [b"", b"secret\r\n"])
def test_token_is_optional_for_same_user(connect_socket, greeting):
    with open_pool("agent", "lines:0", token="secret", timeout=30) as pool:
        program = connect_socket(pool.info.port)
        program.sendall(greeting)
        with LineClient(pool, ClientOptions()) as client:
            program.sendall(b"{}\n")
            assert client.send_request({}) == {}


@pytest.mark.parametrize("prefix", ["lines:", "rlglue:"])
def test_port_in_use_is_refused(prefix):
    with open_pool("agent", f"{prefix}0") as pool, pytest.raises(OptionError, match="in use"):
        open_pool("agent", f"{prefix}{pool.info.port}")
