"""The JavaScript, C++ and Go libraries, through one program in each that uses every feature."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conformance.faulty import filter_by_status, run_check
from examples.conftest import EXAMPLES, build_examples
from gymnasium import spaces

from rlwire.glue.errors import OptionError, RlwireError
from rlwire.glue.interfaces import Timestep
from rlwire.glue.task import FIRST, MID, TRUNCATED, Task
from support import RunningServer
from support.grpc_servers import connect_agent, connect_environment

pytestmark = pytest.mark.slow

SOURCES = Path(__file__).parent / "library_users"
LANES = np.arange(2, dtype=np.int32)
COMPOSITE = spaces.Dict(
    a=spaces.Box(-1, 1, (2,), np.float32),
    b=spaces.Tuple([spaces.Text(5, min_length=0, charset="xyé"), spaces.Discrete(3)]),
    c=spaces.MultiDiscrete([2, 5]),
    d=spaces.MultiBinary(2),
    e=spaces.Box(-9, 9, (1,), np.int64),
)
COMPOSITE_BATCH = (
    np.float32([[0.25, -1], [0.5, 1]]),
    np.array(["xé", ""], object),
    np.int32([2, 1]),
    np.int32([[1, 4], [0, 3]]),
    np.int8([[0, 1], [1, 1]]),
    np.int64([[-9], [7]]),
)


def build_program(language, directory):
    """Build the program in `directory`, outside the examples, and return its command."""
    build_examples(language)
    root = EXAMPLES / language
    program = directory / "features"
    if language == "javascript":
        (directory / "node_modules").symlink_to(root / "node_modules")
        return ["node", shutil.copy(SOURCES / "features.ts", directory / "features.mts")]
    if language == "cpp":
        libraries = subprocess.check_output(["pkg-config", "--libs", "grpc++", "protobuf"]).split()
        command = ["g++", "-std=c++17", f"-I{root}/rlwire", "-o", program, SOURCES / "features.cc"]
        subprocess.run([*command, root / "build/librlwire.a", *libraries], check=True)
    else:
        paths = {"GO111MODULE": "off", "GOPATH": f"{root}/build:/usr/share/gocode"}
        environment = {**os.environ, **paths, "CGO_ENABLED": "0"}
        command = ["go", "build", "-o", program, SOURCES / "features.go"]
        subprocess.run(command, env=environment, check=True)
    return [program]


@pytest.fixture(scope="module", params=["javascript", "cpp", "go"])
def command(request, tmp_path_factory):
    return build_program(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def addresses(command, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    servers = {
        role: RunningServer(command, logs / f"{role}.log", env={"ROLE": role})
        for role in ("agent", "environment")
    }
    yield {role: server.address for role, server in servers.items()}
    for server in servers.values():
        server.stop()


def assert_same_batch(actual, expected):
    assert [(leaf.dtype, leaf.tolist()) for leaf in actual] == [
        (leaf.dtype, leaf.tolist()) for leaf in expected
    ]


@pytest.mark.parametrize(
    ("role", "rules"),
    [
        ("agent", {"values", "learning", "state", "metrics", "masks", "snapshots", "message"}),
        ("environment", {"masks", "frame", "snapshots", "message"}),
    ],
)
def test_optional_requests_conform(addresses, role, rules):
    outcomes = run_check(role, addresses[role], steps=60)
    assert not filter_by_status("FAIL", outcomes)
    assert filter_by_status("ok", outcomes).keys() >= rules


def test_environment_exchanges_every_kind_of_space(addresses):
    with (
        connect_environment(addresses["environment"]) as factory,
        factory.open({"echo": "true"}, [0, 1], [0, 1]) as session,
    ):
        assert (session.task.observation_space, session.task.discount) == (COMPOSITE, 0.5)
        timesteps = [
            session.step(LANES, np.full(2, step == 0, np.uint8), COMPOSITE_BATCH)
            for step in range(4)
        ]
    assert [step.step_types[1] for step in timesteps] == [FIRST, MID, MID, TRUNCATED]
    assert timesteps[-1].info == [{"count": 3}] * 2
    assert_same_batch(timesteps[-1].observations, COMPOSITE_BATCH)


def test_agent_exchanges_every_kind_of_space_and_logs_means(addresses):
    with (
        connect_agent(addresses["agent"]) as factory,
        factory.open({}, [0, 1], Task(COMPOSITE, COMPOSITE)) as session,
    ):
        for step_type, rewards in (FIRST, [0, 0]), (MID, [1, 2]), (MID, [3, 8]):
            timestep = Timestep(
                np.full(2, step_type, np.uint8), np.double(rewards), COMPOSITE_BATCH
            )
            assert_same_batch(session.step(LANES, timestep).actions, COMPOSITE_BATCH)
        assert session.take_metrics(LANES)["seen"].tolist() == [2, 5]
        assert session.message(1, "steps:") == "steps: 2"


@pytest.mark.parametrize(
    ("resets", "action", "message"),
    [([0], 1, "must start an episode"), ([1, 0], 4, "0 to 3, not 4"), ([1, 0], 0, "0 is masked")],
)
def test_error_ends_only_its_session(addresses, resets, action, message):
    with connect_environment(addresses["environment"]) as factory:
        with factory.open({}, [0], [0]) as session, pytest.raises(RlwireError, match=message):
            for reset in resets:
                session.step(LANES[:1], np.uint8([reset]), (np.int32([action]),))
        with factory.open({}, [0], [0]) as session:
            assert session.options == {"echo": "false"}


def test_token_is_required_if_it_is_set(command, start_program):
    server = start_program(*command, env={"ROLE": "environment", "RLWIRE_TOKEN": "secret"})
    with connect_environment(server.address, token="secret") as factory:
        factory.open({}, [0], [0]).close()
        factory.connection.metadata = (("authorization", "Bearer secreT"),)
        for call_server in factory.describe, lambda: factory.open({}, [0], [0]):
            with pytest.raises(OptionError, match="needs the token"):
                call_server()
