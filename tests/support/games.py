"""Small games whose turns can be worked by hand, and agents that record what they receive."""

import os
import time
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from rlwire.glue.interfaces import Agent, AgentFactory, Capability, Decision, Description

TIC_TAC_TOE = "pettingzoo:classic.tictactoe_v3"
DILEMMA_FILE = Path(__file__).resolve().parents[2] / "examples/python/prisoners_dilemma.py"
DILEMMA = f"{DILEMMA_FILE}:PrisonersDilemma"
TIT_FOR_TAT = f"{DILEMMA_FILE}:TitForTat"
ALWAYS_DEFECT = f"{DILEMMA_FILE}:AlwaysDefect"


class Alternating(AECEnv):
    """`a` and `b` move in turn, 4 times in all. Move n pays its mover n, and the other 10 n.

    `a` observes the number of moves so far, and `b` observes that number plus 100.
    """

    metadata = {}

    def __init__(self):
        self.possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return spaces.Discrete(200)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return self.move_count + (100 if agent == "b" else 0)

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        self.agent_selection = "a"
        self.move_count = 0
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        other = "b" if mover == "a" else "a"
        self.move_count += 1
        self._cumulative_rewards[mover] = 0
        self.rewards = {mover: self.move_count, other: 10 * self.move_count}
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, self.move_count == 4)
        self.agent_selection = other


class Staggered(ParallelEnv):
    """`early` plays steps 1 and 2, and terminates. `late` joins after step 1. `absent` never does.

    At step 3, `late` terminates and `steady` is truncated. Step n pays n to each that is listed.
    After a step, a live player may take only action 0, and a finished one has an empty mask.
    """

    metadata = {}

    def __init__(self, fault=""):
        self.possible_agents = ["steady", "early", "late", "absent"]
        self.fault = fault

    def observation_space(self, agent):
        return spaces.Discrete(4)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = ["steady", "early"]
        self.step_count = 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.step_count += 1
        listed = self.agents + (["late"] if self.step_count == 1 else [])
        if self.fault == "undeclared":
            listed.append("stranger")
        terminated = {2: "early", 3: "late"}.get(self.step_count)
        terminations = {agent: agent == terminated for agent in listed}
        truncations = {agent: agent == "steady" and self.step_count == 3 for agent in listed}
        self.agents = [each for each in listed if not (terminations[each] or truncations[each])]
        observations = dict.fromkeys(listed, self.step_count)
        rewards = dict.fromkeys(listed, np.nan if self.fault == "nan" else self.step_count)
        if self.fault == "no observation":
            observations.pop(terminated, None)
        if self.fault == "no flag":
            terminations = {}
        infos = {
            agent: {"score": self.step_count, "action_mask": [agent in self.agents, False]}
            for agent in listed
        }
        return observations, rewards, terminations, truncations, infos


class Curriculum(Staggered):
    """Its rewards grow with each episode, so its snapshot must hold more than a generator."""

    episode_count = 0

    def reset(self, seed=None, options=None):
        self.episode_count += 1
        return super().reset(seed, options)

    def step(self, actions):
        observations, rewards, *remaining = super().step(actions)
        return observations, dict.fromkeys(rewards, self.episode_count), *remaining


class Counter:
    """Its action is the parity of the number of episodes that it has learned from."""

    def __init__(self, log):
        self.log = log
        self.episode_count = 0
        self.is_learning = True

    def start(self, observation):
        self.action = self.episode_count % 2
        self.episode_count += self.is_learning
        self.log("episodes", self.episode_count, "last")
        return self.action

    def step(self, reward, observation):
        return self.action

    def end(self, reward):
        pass

    def set_learning(self, learning):
        self.is_learning = learning

    def get_state(self):
        return str(self.episode_count).encode()

    def set_state(self, state):
        self.episode_count = int(state)


class Rendezvous:
    """Acts only once its peer has been asked for the same step, and fails if that takes 20 s."""

    def __init__(self, directory: str, name: str, peer: str):
        self.paths = Path(directory, name), Path(directory, peer)
        self.step_count = 0

    def start(self, observation):
        self.step_count += 1
        own_path, peer_path = (path.with_suffix(f".{self.step_count}") for path in self.paths)
        own_path.touch()
        deadline = time.monotonic() + 20
        while not peer_path.exists():
            assert time.monotonic() < deadline, "the players did not think at the same time"
            time.sleep(0.005)
        return 0

    def step(self, reward, observation):
        return self.start(observation)

    def end(self, reward, truncated):
        pass


def choose_action(observation_bytes, action_count, mask):
    """A deterministic policy that depends on the whole observation."""
    allowed = np.arange(action_count) if not np.any(mask) else np.flatnonzero(mask)
    return int(allowed[zlib.crc32(observation_bytes) % len(allowed)])


class RecordingFactory(AgentFactory):
    """Records each player's `(step type, reward, observation)`, and its masks."""

    name = "recorder"

    def __init__(self):
        self.streams = defaultdict(list)
        self.masks = defaultdict(list)

    def describe(self):
        return Description(self.name, capabilities=frozenset({Capability.LEARNING}))

    def open(self, options, seeds, task, runs=()):
        player = os.path.basename(runs[0].folder)
        return _RecordingAgent(task, self.streams[player], self.masks[player])


class _RecordingAgent(Agent):
    def __init__(self, task, stream, masks):
        self.task = task
        self.stream = stream
        self.masks = masks

    def step(self, lanes, timestep):
        values = np.concatenate([np.ravel(leaf) for leaf in timestep.observations]).astype(float)
        mask = None if timestep.masks is None else timestep.masks[0].copy()
        self.stream.append((timestep.step_types.item(), timestep.rewards.item(), values.tolist()))
        self.masks.append(mask)
        action = choose_action(values.tobytes(), self.task.action_space.n, mask)
        return Decision((np.array([action], np.int32),))

    def set_learning(self, learning):
        pass
