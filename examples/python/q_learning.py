"""rlwire run --agent examples/python/q_learning.py:QLearning --env gym:CliffWalking-v1"""

import numpy as np


class QLearning:
    """Tabular Q-learning, for discrete observations and actions that start at 0."""

    def __init__(self, observation_space, action_space, rng, alpha=0.5, gamma=0.99, epsilon=0.1):
        self.q = np.zeros((observation_space.n, action_space.n))
        self.rng = rng
        self.alpha = alpha
        self.gamma = gamma
        self.epsilon = epsilon
        self.learning = True

    def start(self, observation):
        values = self.q[observation]
        explore = self.learning and self.rng.random() < self.epsilon
        candidates = np.flatnonzero(explore | (values == values.max()))
        action = candidates[self.rng.integers(len(candidates))]
        self.last_state_action = observation, action
        return action

    def step(self, reward, observation):
        self.update_value(reward + self.gamma * self.q[observation].max())
        return self.start(observation)

    def end(self, reward):
        self.update_value(reward)

    def update_value(self, target):
        if self.learning:
            self.q[self.last_state_action] += self.alpha * (target - self.q[self.last_state_action])

    # The remaining methods are optional.

    def values(self, observation):
        return self.q[observation]

    def set_learning(self, learning):
        self.learning = learning

    def get_state(self):
        return self.q.tobytes()

    def set_state(self, state):
        self.q[:] = np.frombuffer(state).reshape(self.q.shape)
