"""rlwire run --agent examples/python/dqn.py:DQN --env gym:CartPole-v1 --steps 30000 --runs 4"""

import copy
import io

import numpy as np
import torch
from torch import nn


class DQN:
    """Double DQN (van Hasselt, Guez and Silver, 2016), for flat observations."""

    def __init__(self, observation_space, action_space, log, total_steps, lr=1e-3, gamma=0.99):
        input_size = observation_space.shape[0]
        self.action_count = int(action_space.n)
        self.q = nn.Sequential(
            nn.Linear(input_size, 64),
            nn.ReLU(),
            nn.Linear(64, 64),
            nn.ReLU(),
            nn.Linear(64, self.action_count),
        )
        self.target_q = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), lr)
        # Each row is a state, an action, a reward, the next state and its discount.
        self.replay_buffer = np.zeros((50_000, 2 * input_size + 3), np.float32)
        self.column_widths = [input_size, 1, 1, input_size, 1]
        self.log = log
        self.gamma = gamma
        self.exploration_steps = 0.2 * total_steps
        self.step_count = 0
        self.learning = True

    def start(self, observation):
        epsilon = max(0.02, 1 - self.step_count / self.exploration_steps)
        if self.learning and np.random.rand() < epsilon:
            action = np.random.randint(self.action_count)
        else:
            action = int(self.values(observation).argmax())
        self.last_state_action = observation, action
        return action

    def step(self, reward, observation):
        self.record_transition(reward, observation, self.gamma)
        return self.start(observation)

    def end(self, reward, observation):
        self.record_transition(reward, observation, 0.0)

    def record_transition(self, reward, observation, discount):
        if not self.learning:
            return
        row = np.hstack([*self.last_state_action, reward, observation, discount])
        self.replay_buffer[self.step_count % len(self.replay_buffer)] = row
        self.step_count += 1
        if self.step_count >= 500 and self.step_count % 2 == 0:
            self.update_network()
        if self.step_count % 200 == 0:
            self.target_q.load_state_dict(self.q.state_dict())

    def update_network(self):
        row_count = min(self.step_count, len(self.replay_buffer))
        batch = torch.from_numpy(self.replay_buffer[np.random.randint(row_count, size=64)])
        state, action, reward, next_state, discount = batch.split(self.column_widths, 1)
        with torch.no_grad():
            greedy_action = self.q(next_state).argmax(1, keepdim=True)
            target = reward + discount * self.target_q(next_state).gather(1, greedy_action)
        loss = nn.functional.smooth_l1_loss(self.q(state).gather(1, action.long()), target)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.log("loss", loss.item())

    # The remaining methods are optional.

    def values(self, observation):
        with torch.no_grad():
            return self.q(torch.as_tensor(observation, dtype=torch.float32)).numpy()

    def set_learning(self, learning):
        self.learning = learning

    def get_state(self):
        file = io.BytesIO()
        torch.save(self.q.state_dict(), file)
        return file.getvalue()

    def set_state(self, state):
        for network in self.q, self.target_q:
            network.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
