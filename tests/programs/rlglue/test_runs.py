"""RL-Glue programs in `rlwire run`, both in this process and behind gRPC."""

import json
import re
import shlex
import struct
import sys

import psutil
import pytest
from programs.commands import get_rlglue_command_spec, list_replica_pids, open_pool
from programs.rlglue.fake_programs import (
    SPEC_PREFIX,
    Code,
    ConstantAgent,
    Corridor,
    FaultyAgent,
    TileSarsa,
    pack_frame,
    pack_text,
    pack_value,
    unpack_value,
)

from rlwire.experiment import Stepper
from rlwire.glue.errors import OptionError, RlwireError
from support import wait_until

ANY_PORT = "rlglue:0"


def assert_frames_forwarded_unchanged(results, agent, corridor):
    assert results.episodes["return"].tolist() == [-6] * 4
    assert agent.wait_for_codes().count(Code.agent_end) == 4
    assert corridor.wait_for_codes()[-1] == Code.terminate
    init_call, _, step_call, *_ = agent.calls
    assert init_call == (Code.agent_init, pack_text(corridor.task_spec))
    observation = pack_value([4], *corridor.extra_arrays)
    assert step_call == (Code.agent_step, struct.pack(">d", -1) + observation)
    assert {call.payload for call in corridor.calls if call.code == Code.env_step} == {agent.action}


def test_agent_program_learns_mountain_car(run, connect_on_demand):
    connect_on_demand(agent := TileSarsa())
    results = run(ANY_PORT, "mountain-car", runs=1, episodes=60)
    steps = results.episodes["steps"]
    assert steps[-10:].mean() < 250 < 500 < steps[:3].mean()
    assert agent.wait_for_codes()[-3:] == [Code.agent_end, Code.agent_cleanup, Code.terminate]
    config = json.loads((results.folder / "experiment.json").read_text())["configs"][0]
    assert not config["agent"]["repeatable"]
    assert config["environment"]["repeatable"]


def test_sarsa_learns_environment_program_in_each_run(run, connect_on_demand):
    connect_on_demand(corridor := Corridor())
    options = {"epsilon": 0, "gamma": 1}
    episodes = run("sarsa", ANY_PORT, agent_options=options, runs=2, episodes=150).episodes
    assert episodes["steps"][episodes["episode"] == 0].min() > 6
    assert episodes["steps"][episodes["episode"] == 149].tolist() == [6, 6]
    assert episodes["discounted_return"][-1] == -(1 - 0.5**6) / 0.5
    step_codes = (Code.env_start, Code.env_step)
    other_codes = [code for code in corridor.wait_for_codes() if code not in step_codes]
    assert other_codes == [*[Code.env_init, Code.env_cleanup] * 2, Code.terminate]
    actions = [call.payload for call in corridor.calls if call.code == Code.env_step]
    assert {unpack_value(action).ints[0] for action in actions} == {-1, 0, 1}


def test_time_limit_does_not_call_agent_end(run, connect_on_demand):
    connect_on_demand(agent := ConstantAgent())
    episodes = run(ANY_PORT, "mountain-car", runs=2, episodes=2, max_steps=2).episodes
    assert episodes["return"].tolist() == [-2] * 4
    episode_codes = [Code.agent_start, Code.agent_step, Code.agent_step]
    run_codes = [Code.agent_init, *episode_codes * 2, Code.agent_cleanup]
    assert agent.wait_for_codes() == [*run_codes * 2, Code.terminate]


def test_terminal_flag_2_truncates_episode(run, connect_on_demand):
    connect_on_demand(agent := ConstantAgent(), Corridor(terminal_flag=2))
    results = run(ANY_PORT, ANY_PORT, runs=1, episodes=1)
    assert results.episodes["outcome"].tolist() == ["truncated"]
    assert agent.wait_for_codes() == [
        Code.agent_init,
        Code.agent_start,
        *[Code.agent_step] * 6,
        Code.agent_cleanup,
        Code.terminate,
    ]


@pytest.mark.parametrize(
    ("task_spec", "extra_arrays", "action"),
    [
        (None, (), pack_value([1])),
        (
            b"VERSION Maze-v2 caf\xe9 (",
            ([float("nan")], b"\0\xff"),
            pack_value([1, 5], [0.5], b"x"),
        ),
        (b"", (), pack_value([1])),
        # These specs can be parsed, but the programs' values violate them.
        (None, ([2.5], b"ab"), pack_value([1, 18])),
        (
            f"{SPEC_PREFIX} 1 OBSERVATIONS INTS (0 4) ACTIONS INTS (2 3) EXTRA".encode(),
            (),
            pack_value([1]),
        ),
    ],
    ids=["valid", "private-spec", "empty-spec", "wrong-counts", "out-of-range"],
)
def test_programs_on_one_port_exchange_exact_bytes(
    run, connect_on_demand, task_spec, extra_arrays, action
):
    agent = ConstantAgent(action)
    corridor = Corridor(task_spec, extra_arrays=extra_arrays)
    connect_on_demand(agent, corridor)
    assert_frames_forwarded_unchanged(run(ANY_PORT, ANY_PORT, runs=2, episodes=2), agent, corridor)


@pytest.mark.slow
def test_served_programs_exchange_exact_bytes_but_no_code(run, serve):
    servers = serve("agent", ANY_PORT), serve("env", ANY_PORT)
    agent_port, environment_port = (
        re.search(r"RLGLUE_PORT=(\d+)", server.log.read_text())[1] for server in servers
    )
    agent = ConstantAgent(pack_value([1], [0.25])).connect(agent_port)
    private_spec = b"private \xff text"
    corridor = Corridor(private_spec, extra_arrays=([1e300], b"\0")).connect(environment_port)
    addresses = [server.address for server in servers]
    results = run(*addresses, runs=2, episodes=2)

    corridor.task_spec = f"{SPEC_PREFIX} 1 OBSERVATIONS INTS (0 exit()) EXTRA".encode()
    with pytest.raises(RlwireError, match="could run it as code"):
        run(*addresses, runs=1, episodes=1, link="relay")
    corridor.task_spec = private_spec

    for server in servers:
        server.process.terminate()
    assert_frames_forwarded_unchanged(results, agent, corridor)
    assert agent.wait_for_codes().count(Code.agent_init) == 2
    assert agent.wait_for_codes()[-1] == Code.terminate


def test_unparsable_task_spec_is_explained(run, connect_on_demand, caplog):
    connect_on_demand(corridor := Corridor(b"VERSION Maze-v2"))
    with pytest.raises(RlwireError, match="unread RL-Glue value"):
        run("sarsa", ANY_PORT, runs=1)
    assert "'Maze-v2', is private" in caplog.text
    assert corridor.wait_for_codes() == [Code.env_init, Code.env_cleanup, Code.terminate]


def test_task_spec_option_overrides_program(run, connect_on_demand):
    connect_on_demand(Corridor(b"VERSION Maze-v2"))
    options = {"task_spec": "2:e:1_[i]_[3,9]:1_[i]_[1,1]"}
    results = run("sarsa", ANY_PORT, env_options=options, runs=1, episodes=1)
    assert results.episodes["steps"].tolist() == [6]


@pytest.mark.parametrize(
    ("invalid_bytes", "expected_message"),
    [
        (
            pack_frame(Code.env_step, pack_value([1])),
            r"code 13 instead of its response to agent_step \(code 6\)",
        ),
        (struct.pack(">ii", Code.agent_step, 2**31 - 1), "2,147,483,647 bytes.*0 to 15 MiB"),
        (struct.pack(">ii", Code.agent_step, -8), "-8 bytes"),
        (
            pack_frame(Code.agent_step, struct.pack(">iii", 2**31 - 1, 0, 0)),
            "declares 2,147,483,647 ints",
        ),
        (pack_frame(Code.agent_step, pack_value([1]))[:11], "in mid-frame, 11 bytes into"),
        (b"", "did not send its response to agent_step within 0.5 s"),
        (
            pack_frame(Code.agent_step, pack_value([], [1.0])),
            "0 ints, 1 doubles.*the task spec says 1 ints",
        ),
        (pack_frame(Code.agent_step, pack_value([3])), "action = 3.*choices 0 to 2"),
    ],
    ids=["code", "too-long", "negative", "counts", "truncated", "silent", "types", "range"],
)
def test_invalid_response_fails_run_and_terminates_program(
    run, connect_on_demand, invalid_bytes, expected_message
):
    connect_on_demand(agent := FaultyAgent(invalid_bytes))
    pattern = f"the RL-Glue agent on port .*{expected_message}"
    with pytest.raises(RlwireError, match=pattern) as caught:
        run(ANY_PORT, "mountain-car", runs=1, timeout=0.5)
    assert agent.wait_for_codes()[-1] == Code.terminate
    assert not len(caught.value.results.episodes)


@pytest.mark.parametrize(
    ("last_bytes", "position"), [(b"", "before"), (b"\0\0\0\6\0", "5 bytes into")]
)
def test_disconnected_program_records_no_episode(run, connect_on_demand, last_bytes, position):
    connect_on_demand(FaultyAgent(last_bytes, disconnects=True), corridor := Corridor())
    pattern = f"disconnected {position} its response.*No other program connected"
    with pytest.raises(RlwireError, match=pattern) as caught:
        run(ANY_PORT, ANY_PORT, runs=1, wait=0.1)
    assert not len(caught.value.results.episodes)
    assert corridor.wait_for_codes()[-1] == Code.terminate


def test_run_restarts_on_replacement_program(run, connect_on_demand):
    connect_on_demand(FaultyAgent(b"", disconnects=True), ConstantAgent(), Corridor())
    assert run(ANY_PORT, ANY_PORT, runs=1, episodes=2).episodes["steps"].tolist() == [6, 6]


def test_connection_timeout_terminates_other_program(run, connect_on_demand):
    connect_on_demand(agent := ConstantAgent())
    with pytest.raises(RlwireError, match=r"no RL-Glue environment connected .* within 0\.2 s"):
        run(ANY_PORT, ANY_PORT, timeout=0.2)
    assert agent.wait_for_codes() == [Code.terminate]


def test_run_refuses_invalid_port(run):
    with pytest.raises(OptionError, match="Write rlglue:PORT"):
        run("rlglue:70000", "acrobot")


def test_run_refuses_port_in_use(run):
    with open_pool("agent", ANY_PORT) as pool, pytest.raises(OptionError, match="in use"):
        run(f"rlglue:{pool.info.port}", "acrobot")


def test_stepper_forwards_messages(connect_on_demand):
    connect_on_demand(agent := ConstantAgent(), Corridor())
    with Stepper(ANY_PORT, ANY_PORT) as stepper:
        assert stepper.agent_message("ping") == "PING"
        assert stepper.env_message("ping") == ""
        assert stepper.start() == (3, 1)
        assert stepper.episode(4)[:2] == (4, -4)
    assert agent.wait_for_codes() == [
        Code.agent_init,
        Code.agent_message,
        *[Code.agent_start] * 2,
        *[Code.agent_step] * 4,
        Code.agent_cleanup,
        Code.terminate,
    ]


def test_record_refuses_opaque_values(run, connect_on_demand):
    connect_on_demand(agent := ConstantAgent(), Corridor(b"a maze"))
    with pytest.raises(RlwireError, match="but this task's may have"):
        run(ANY_PORT, ANY_PORT, runs=1, episodes=1, max_steps=1, record=True)
    assert agent.wait_for_codes() == [Code.agent_init, Code.agent_cleanup, Code.terminate]


def test_each_worker_gets_configured_replica(run, monkeypatch, caplog):
    monkeypatch.setenv("REPLICAS", "2")
    agent = get_rlglue_command_spec("ConstantAgent", "{port}")
    environment = get_rlglue_command_spec("ConfigurableCorridor")
    options = {"messages": "end 5"}
    results = run(agent, environment, env_options=options, runs=4, episodes=2, workers=2)
    assert results.episodes["steps"].tolist() == [2] * 8
    manifest = (results.folder / "experiment.json").read_text()
    assert Corridor.task_spec.decode() in manifest
    assert "end 5" in manifest
    assert caplog.text.count("responded to 'end 5' with 'accepted'") == 1
    wait_until(lambda: not any(map(psutil.pid_exists, list_replica_pids())))


@pytest.mark.parametrize(
    ("code", "wait", "expected_message"),
    [
        ("exit(3)", 60, "exited with status 3 before it connected"),
        ("import time; time.sleep(600)", 0.2, "ignores RLGLUE_PORT, write {port}"),
    ],
)
def test_command_that_never_connects_is_explained(code, wait, expected_message):
    spec = "rlglue:cmd:" + shlex.join([sys.executable, "-I", "-c", code])
    with (
        open_pool("agent", spec, wait=wait) as pool,
        pytest.raises(RlwireError, match=expected_message),
    ):
        pool.acquire()


def test_messages_and_freeze_reach_agent_in_order(run, connect_on_demand):
    connect_on_demand(agent := ConstantAgent())
    options = {"messages_before_init": "a", "messages": ["b", 2], "freeze": "learning"}
    flags = {"runs": 1, "episodes": 1, "max_steps": 1, "evaluate": 1}
    assert len(run(ANY_PORT, "mountain-car", agent_options=options, **flags).evaluation) == 1
    agent.wait_for_codes()
    calls = [
        call.payload[4:].decode() if call.code == Code.agent_message else call.code
        for call in agent.calls
    ]
    episode_codes = [Code.agent_start, Code.agent_step]
    assert calls == [
        *("a", Code.agent_init, "b", "2", *episode_codes),
        *("freeze learning", *episode_codes, "unfreeze learning"),
        *(Code.agent_cleanup, Code.terminate),
    ]


def test_evaluation_requires_freeze_option(run):
    with pytest.raises(OptionError, match="cannot switch learning off"):
        run(ANY_PORT, "mountain-car", runs=1, episodes=1, max_steps=1, evaluate=1)
