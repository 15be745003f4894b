"""rlwire run --agent examples/python/numpy_sarsa.py:SarsaLambda --env mountain-car

The built-in sarsa, expected-sarsa and q-learning in plain NumPy, to copy and change.
The tests check that both versions learn the same weights.
"""

import itertools

import numpy as np


class SarsaLambda:
    """Sutton and Barto (2018), section 12.7, over a Fourier basis or a table."""

    def __init__(
        self,
        observation_space,
        action_space,
        rng,
        order=3,
        alpha=0.01,
        gamma=1.0,
        trace_decay=0.9,
        epsilon=0.0,
        traces="true-online",  # Or accumulating, or replacing.
        target="sarsa",  # Or expected-sarsa, or q-learning.
        sharing=0.0,
    ):
        self.space = observation_space
        self.rng = rng
        self.traces = traces
        self.target = target
        self.gamma = gamma
        self.trace_decay = trace_decay
        self.epsilon = epsilon
        if hasattr(observation_space, "n"):
            scales = np.ones(observation_space.n)
        else:
            combinations = itertools.product(range(order + 1), repeat=len(observation_space.low))
            self.frequencies = np.array(list(combinations))
            scales = 1 / np.maximum(np.linalg.norm(self.frequencies, axis=1), 1)
        # There is a row of weights for each action, and a last row that all actions share.
        self.alpha = alpha * np.outer([1] * action_space.n + [sharing], scales)
        self.w = np.zeros_like(self.alpha)

    def compute_features(self, observation):
        if hasattr(self.space, "n"):
            return np.eye(self.space.n)[observation]
        scaled = (observation - self.space.low) / (self.space.high - self.space.low)
        return np.cos(np.pi * self.frequencies @ scaled)

    def values(self, observation):
        return (self.w[:-1] + self.w[-1]) @ self.compute_features(observation)

    def choose(self, q):
        explore = self.rng.random() < self.epsilon
        return self.rng.choice(np.flatnonzero(explore | (q == q.max())))

    def start(self, observation):
        self.z = np.zeros_like(self.w)
        q = self.values(observation)
        return self.record_action(observation, self.choose(q), q)

    def step(self, reward, observation):
        q = self.values(observation)
        action = self.choose(q)
        next_value = {
            "sarsa": q[action],
            "expected-sarsa": (1 - self.epsilon) * q.max() + self.epsilon * q.mean(),
            "q-learning": q.max(),
        }[self.target]
        self.update_weights(reward + self.gamma * next_value)
        if self.target == "q-learning" and q[action] < q.max():
            self.z[:] = 0
        return self.record_action(observation, action, q)

    def end(self, reward):
        self.update_weights(reward)

    def record_action(self, observation, action, q):
        self.x = np.zeros_like(self.w)
        self.q_old = q[action]
        self.x[[action, -1]] = self.compute_features(observation)
        return action

    def update_weights(self, target):
        x = self.x
        alpha = self.alpha
        q = np.vdot(self.w, self.x)
        delta = target - q
        z = self.gamma * self.trace_decay * self.z
        if self.traces == "true-online":
            self.z = z + (1 - np.vdot(alpha * z, x)) * x
            self.w += alpha * ((delta + q - self.q_old) * self.z - (q - self.q_old) * x)
        else:
            self.z = z + x if self.traces == "accumulating" else np.where(abs(x) > abs(z), x, z)
            self.w += alpha * delta * self.z
