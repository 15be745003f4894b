"""rlwire run --agent examples/python/training_script.py:train --env gym:CliffWalking-v1"""

import numpy as np


def train(env, log, set_policy, register_state, alpha=0.5, gamma=0.99, epsilon=0.1):
    """Run tabular Q-learning in a loop, which rlwire stops when the budget is exhausted."""
    # Snapshots store the registered object. In a resumed run, this returns the stored table.
    q = register_state(np.zeros((env.observation_space.n, env.action_space.n)))
    set_policy(lambda state: q[state].argmax())
    while True:
        state, _ = env.reset()
        done = False
        while not done:
            explore = np.random.rand() < epsilon
            action = env.action_space.sample() if explore else q[state].argmax()
            next_state, reward, terminated, truncated, _ = env.step(action)
            next_value = 0.0 if terminated else q[next_state].max()
            td_error = reward + gamma * next_value - q[state, action]
            q[state, action] += alpha * td_error
            log("td_error", abs(td_error))
            state = next_state
            done = terminated or truncated
