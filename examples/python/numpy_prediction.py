"""rlwire run --agent examples/python/numpy_prediction.py:IbpV --env random-chain -E features=200

The rules of the built-in td and ibp-v in plain NumPy, to copy and change. The agents take their
observations as features. The tests check that both versions learn the same weights.
"""

import numpy as np


class Rule:
    """TD(λ), TDC, LSTD or iLSTD. LSTD only accumulates its sums: the solution is w + A⁻¹μ."""

    def __init__(self, name, size, alpha, gamma, trace_decay, descents=1):
        self.name = name
        self.alpha = alpha
        self.gamma = gamma
        self.trace_decay = trace_decay
        self.w = np.zeros(size)
        self.z = np.zeros(size)
        self.descents = descents
        self.reset_statistics()

    def reset_statistics(self):
        size = len(self.w)
        self.h = np.zeros(size)
        self.mu = np.zeros(size)
        self.scale = np.zeros(size)
        self.a = np.zeros((size, size))

    def learn(self, x, x_next, delta, is_first):
        """`x_next` is zero at a terminal state, and `is_first` marks an episode's first step."""
        decay = 0.0 if is_first else self.gamma * self.trace_decay
        z = self.z = decay * self.z + x
        if self.name == "td":
            self.w += self.alpha * delta * z
        elif self.name == "tdc":
            correction = self.gamma * (1 - self.trace_decay) * (z @ self.h) * x_next
            self.w += self.alpha * (delta * z - correction)
            self.h += 0.1 * self.alpha * (delta * z - (self.h @ x) * x)
        else:
            self.a += np.outer(z, x - self.gamma * x_next)
            self.mu += delta * z
            self.scale += np.abs(z * x)
            if self.name != "ilstd" or not self.scale.any():
                return
            for _ in range(self.descents):
                gains = self.mu**2 / np.where(self.scale > 0, self.scale, np.inf)
                j = np.argmax(gains >= (1 - 1e-9) * gains.max())  # Ties go to the lowest index.
                change = self.alpha * self.mu[j] / self.scale[j]
                self.w[j] += change
                self.mu -= change * self.a[:, j]


class Td:
    """Predicts the state values of a task with one action."""

    def __init__(self, observation_space, rule="td", alpha=0.001, gamma=0.99, trace_decay=0.8):
        self.gamma = gamma
        self.learner = Rule(rule, observation_space.shape[0], alpha, gamma, trace_decay)

    def start(self, observation):
        self.x = np.array(observation, float)
        self.is_first = True
        return 0

    def step(self, reward, observation):
        x_next = np.array(observation, float)
        self.learn(self.x, reward, x_next, self.is_first)
        self.x = x_next
        self.is_first = False
        return 0

    def end(self, reward):
        self.learn(self.x, reward, np.zeros_like(self.x), self.is_first)

    def learn(self, x, reward, x_next, is_first):
        self.learner.learn(x, x_next, reward + (self.gamma * x_next - x) @ self.learner.w, is_first)

    def values(self, observation):
        return observation @ self.learner.w


class IbpV(Td):
    """Algorithm 2 of Sun, Gomez, Ring and Schmidhuber (2011). It adds up to `columns` features."""

    def __init__(
        self,
        observation_space,
        rule="td",
        alpha=0.00025,
        primary_alpha=0.05,
        gamma=0.99,
        period=5_000,
        columns=10,
    ):
        super().__init__(observation_space, rule, alpha, gamma, trace_decay=0)
        self.primary = Rule(rule, columns, primary_alpha, gamma, trace_decay=0)
        self.mixing = np.zeros((observation_space.shape[0], columns))  # W
        self.period = period
        self.step_count = 0

    def learn(self, x, reward, x_next, is_first):
        primary = self.primary
        secondary = self.learner
        refined = x @ self.mixing
        refined_next = x_next @ self.mixing
        delta = reward + (self.gamma * refined_next - refined) @ primary.w
        primary.learn(refined, refined_next, delta, is_first)
        # The secondary learner's reward is the primary's TD error.
        secondary.learn(x, x_next, delta + (secondary.gamma * x_next - x) @ secondary.w, is_first)
        self.step_count += 1
        column_count, remainder = divmod(self.step_count, self.period)
        if remainder == 0 and column_count <= len(primary.w):
            self.mixing[:, column_count - 1] = secondary.w
            secondary.w = np.zeros_like(secondary.w)
            primary.reset_statistics()
            secondary.reset_statistics()

    def values(self, observation):
        return observation @ self.mixing @ self.primary.w
