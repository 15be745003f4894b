"""`rlwire glue`, driven by an experiment program."""

import socket
import struct
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from programs.commands import open_factory
from programs.rlglue.fake_programs import (
    Code,
    Connection,
    ConstantAgent,
    Corridor,
    Experiment,
    Frame,
    pack_frame,
    pack_text,
    pack_value,
    unpack_value,
)

from rlwire.glue.interfaces import Agent, AgentFactory, Decision, Description
from rlwire.glue.task import Walks
from rlwire.programs.rlglue.pair import RlGluePair

TERMINATE_FRAME = Frame(Code.terminate)
SHORT_EPISODE_ENV = """
import gymnasium

class ShortEpisodeEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9, start=1)

    def reset(self, seed=None, options=None):
        self.time = 1
        return 1, {}

    def step(self, action):
        self.time += 1
        return self.time, action / 2, False, self.time == 4, {}
"""


class GlueProcess:
    def __init__(self, server, resources):
        self._resources = resources
        self.process = server.process
        self.log = server.log
        self.port = server.address.rpartition(":")[2]

    def connect(self, connection_type=Experiment):
        return self._resources.enter_context(closing(connection_type(self.port)))

    def wait_for_error(self):
        assert self.process.wait(30) == 1
        assert "Traceback" not in self.log.read_text()
        return self.log.read_text().splitlines()[-1]


@pytest.fixture
def start_glue(serve):
    with ExitStack() as resources:
        yield lambda *flags: GlueProcess(serve("glue", "--port", "0", *flags), resources)


def test_glue_counts_steps_and_relays_frames_like_rl_glue(start_glue):
    glue = start_glue()
    glue.connect(Connection).close()  # A port probe is ignored.
    silent_connection = glue.connect(Connection)
    replaced_agent = ConstantAgent().connect(glue.port)
    agent = ConstantAgent(pack_value([6])).connect(glue.port)
    corridor = Corridor().connect(glue.port)
    experiment = glue.connect()
    # The environment's response has no payload.
    assert experiment.call(Code.RL_env_message, pack_text(b"?")) == pack_text(b"")
    assert replaced_agent.wait_for_codes() == [Code.terminate]
    assert silent_connection.read_frame() == TERMINATE_FRAME

    experiment.call(Code.RL_init)
    experiment.call(Code.RL_start)
    expected_step = struct.pack(">id", 1, -1) + pack_value([9]) + pack_value()
    assert experiment.call(Code.RL_step) == expected_step
    agent.action = pack_value([1])
    assert experiment.run_episode(1) == (0, 1, 0)
    assert experiment.run_episode(6) == (0, 6, -5)
    # An episode that reached its step limit can continue.
    assert experiment.call(Code.RL_step)[:4] == struct.pack(">i", 1)
    assert experiment.run_episode(7) == (1, 6, -6)
    corridor.terminal_flag = 5
    assert experiment.run_episode(0) == (5, 7, -6)
    assert experiment.call(Code.RL_num_episodes, result_format=">i") == 3

    experiment.call(Code.RL_init)
    assert experiment.call(Code.RL_num_steps, result_format=">i") == 0
    assert experiment.call(Code.RL_num_episodes, result_format=">i") == 0
    experiment.call(Code.terminate)
    assert agent.wait_for_codes().count(Code.agent_end) == 3
    assert agent.wait_for_codes()[-3:] == [Code.agent_step, Code.agent_init, Code.terminate]
    assert corridor.wait_for_codes()[-2:] == [Code.env_init, Code.terminate]
    assert glue.process.wait(30) == 0


@pytest.mark.slow
def test_glue_returns_match_rlwire_run(start_glue, run, shared):
    glue = start_glue("--agent", "sarsa", "--env", shared("env", "mountain-car"), "--seed", "3")
    experiment = glue.connect()
    returns = []
    for _ in range(2):
        task_spec = experiment.call(Code.RL_init)
        assert b" DOUBLES (-1.2 0.6) (-0.07 0.07) ACTIONS INTS (0 2) " in task_spec
        returns += [experiment.run_episode(301).total_reward for _ in range(4)]
        experiment.call(Code.RL_cleanup)
    rows = run("sarsa", "mountain-car", runs=2, episodes=4, max_steps=300, seed=3).episodes
    assert returns == rows["return"][(rows["run"] * 4 + rows["episode"]).argsort()].tolist()
    assert max(returns) > -300
    experiment.send(pack_frame(Code.RL_step))
    assert experiment.read_frame() == TERMINATE_FRAME
    assert "must call RL_init" in glue.wait_for_error()


def test_builtin_agent_learns_environment_program_and_freezes(start_glue):
    glue = start_glue("--agent", "sarsa", "-A", "epsilon=0.5", "-A", "gamma=1")
    corridor = Corridor().connect(glue.port)
    experiment = glue.connect()
    assert experiment.call(Code.RL_agent_message, pack_text(b"too early")) == pack_text(b"")
    assert experiment.call(Code.RL_init) == pack_text(corridor.task_spec)
    assert max(experiment.run_episode(0).step_count for _ in range(200)) > 6
    experiment.call(Code.RL_step)  # A step after the end of the episode.
    response = experiment.call(Code.RL_agent_message, pack_text(b"freeze learning"))
    assert response == pack_text(b"learning is off")
    assert {experiment.run_episode(50) for _ in range(5)} == {(1, 6, -6)}
    experiment.call(Code.RL_init)
    experiment.close()
    step_codes = (Code.env_start, Code.env_step)
    other_codes = [code for code in corridor.wait_for_codes() if code not in step_codes]
    assert other_codes == [Code.env_init, Code.env_init, Code.terminate]
    assert glue.process.wait(30) == 0
    assert "'too early'" in glue.log.read_text()


@pytest.mark.slow
def test_environment_time_limit_does_not_call_agent_end(start_glue):
    Path("short.py").write_text(SHORT_EPISODE_ENV)
    glue = start_glue("--env", "short.py:ShortEpisodeEnv")
    agent = ConstantAgent().connect(glue.port)
    experiment = glue.connect()
    experiment.call(Code.RL_init)
    assert experiment.run_episode(0) == (2, 4, 1.5)
    experiment.send(pack_frame(Code.RL_step))
    expected_codes = [Code.agent_init, Code.agent_start, *[Code.agent_step] * 3, Code.terminate]
    assert agent.wait_for_codes() == expected_codes
    assert unpack_value(agent.calls[-2].payload[8:]).ints == [4]
    assert "time limit" in glue.wait_for_error()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_bytes", "expected_message"),
    [
        (pack_frame(99), "sent code 99 instead of a request"),
        (pack_frame(Code.RL_episode, bytes(4))[:10], "disconnected 10 bytes into a request"),
        (
            pack_frame(Code.RL_init) + pack_frame(Code.RL_episode, bytes(4)),
            "disconnected during RL_episode",
        ),
    ],
    ids=["unknown-code", "truncated", "endless-episode"],
)
def test_experiment_failure_terminates_all_programs(start_glue, request_bytes, expected_message):
    glue = start_glue()
    agent = ConstantAgent(pack_value([0])).connect(glue.port)
    corridor = Corridor().connect(glue.port)
    experiment = glue.connect()
    experiment.send(request_bytes)
    experiment.socket.shutdown(socket.SHUT_WR)
    assert expected_message in glue.wait_for_error()
    assert agent.wait_for_codes()[-1] == Code.terminate
    assert corridor.wait_for_codes()[-1] == Code.terminate
    assert list(iter(experiment.read_frame, None))[-1] == TERMINATE_FRAME


@pytest.mark.slow
def test_invalid_role_is_refused(start_glue):
    glue = start_glue()
    agent = ConstantAgent().connect(glue.port)
    invalid_program = glue.connect(Connection)
    invalid_program.send(pack_frame(9))
    assert "sent code 9 instead of its role" in glue.wait_for_error()
    assert agent.wait_for_codes() == [Code.terminate]
    assert invalid_program.read_frame() == TERMINATE_FRAME


@pytest.mark.slow
def test_sigterm_terminates_waiting_programs(start_glue):
    glue = start_glue()
    replaced_agent = ConstantAgent().connect(glue.port)
    agent = ConstantAgent().connect(glue.port)
    replaced_agent.wait_for_codes()  # The server has now accepted `agent`.
    glue.process.terminate()
    assert agent.wait_for_codes() == [Code.terminate]
    assert glue.process.wait(30) == 130


class WalkRequestingAgent(Agent, AgentFactory):
    """Requests random walks, and then always steps right."""

    name = "the agent"
    wants_walks = Walks(count=2, steps=3)

    def describe(self):
        return Description(self.name)

    def open(self, options, seeds, task, runs=()):
        return self

    def prepare(self, lanes, model, walks):
        self.walks = walks

    def step(self, lanes, timestep):
        return Decision((np.int32([2]),))


def test_agent_receives_requested_walks(connect_on_demand):
    connect_on_demand(corridor := Corridor())
    agent = WalkRequestingAgent()
    environments = open_factory("environment", "rlglue:0")
    with RlGluePair(
        agent, environments, agent_options={}, environment_options={}, seed=0, notify=print
    ) as pair:
        assert pair.start_run() == corridor.task_spec
        assert pair.agent.call(Code.agent_start, pack_value([3])) == pack_value([1])
    assert agent.walks.lanes.tolist() == [0, 0, 0, 1, 1, 1]
    walk_codes = [Code.env_init, Code.env_start, *[Code.env_step] * 3, Code.env_cleanup]
    assert corridor.wait_for_codes() == [
        *(Code.env_init, Code.env_cleanup),
        *walk_codes * 2,
        *(Code.env_init, Code.terminate),
    ]
