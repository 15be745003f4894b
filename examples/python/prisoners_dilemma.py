"""The iterated prisoner's dilemma as a PettingZoo game, with two fixed strategies.

rlwire run --env examples/python/prisoners_dilemma.py:PrisonersDilemma --agent sarsa --runs 2 \
    --player column=examples/python/prisoners_dilemma.py:TitForTat --episodes 20
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

COOPERATE = 0
DEFECT = 1
PAYOFFS = [[3, 0], [5, 1]]  # Indexed by a player's own action, and then by the other's.


class PrisonersDilemma(ParallelEnv):
    """Each player observes its own last action, and then the other's."""

    def __init__(self, rounds=10):
        self.possible_agents = ["row", "column"]
        self.rounds = rounds

    def observation_space(self, agent):
        return spaces.Box(0, 1, (2,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.round = 0
        return {agent: np.zeros(2) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        row, column = actions["row"], actions["column"]
        observations = {"row": np.array([row, column]), "column": np.array([column, row])}
        rewards = {"row": PAYOFFS[row][column], "column": PAYOFFS[column][row]}
        self.round += 1
        terminations = dict.fromkeys(self.agents, False)
        truncations = dict.fromkeys(self.agents, self.round == self.rounds)
        infos = {agent: {} for agent in self.agents}
        if self.round == self.rounds:
            self.agents = []
        return observations, rewards, terminations, truncations, infos


class TitForTat:
    """Cooperates first, and then repeats the other player's last action."""

    def start(self, observation):
        return COOPERATE

    def step(self, reward, observation):
        return int(observation[1])

    def end(self, reward):
        pass

    def set_learning(self, learning):
        pass


class AlwaysDefect(TitForTat):
    """Defects in every round."""

    def start(self, observation):
        return DEFECT

    def step(self, reward, observation):
        return DEFECT
