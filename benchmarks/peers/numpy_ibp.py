"""Online IBP-V (Algorithm 2) on random chains in plain NumPy. Prints steps a second.

numpy_ibp.py sequential|batched STEPS: the 100 runs one at a time, or all in each array operation.
"""

import sys
import time

import numpy as np

RUN_COUNT = 100
STATE_COUNT = 500
BRANCHING = 5
FEATURE_COUNT = 1_000
GAMMA = 0.99
ALPHA = 0.05
PERIOD = 5_000


def sample_chain(rng):
    """Return a random chain's successors, their cumulative probabilities, rewards and features."""
    successors = np.argsort(rng.random((STATE_COUNT, STATE_COUNT)))[:, :BRANCHING]
    thresholds = np.sort(rng.random((STATE_COUNT, BRANCHING - 1)))
    features = (rng.random((STATE_COUNT, FEATURE_COUNT)) < 0.2) / np.sqrt(FEATURE_COUNT)
    return successors, thresholds, rng.standard_normal(STATE_COUNT), features


def train_one_run(rng, steps, successors, thresholds, rewards, features):
    """Train one run on a chain from `sample_chain`."""
    mixing = np.zeros((0, FEATURE_COUNT))
    theta = np.zeros(0)
    w = np.zeros(FEATURE_COUNT)
    state = 0
    for step in range(1, steps + 1):
        next_state = successors[state, thresholds[state].searchsorted(rng.random())]
        phi = features[state]
        phi_difference = GAMMA * features[next_state] - phi
        td_error = rewards[state] + mixing @ phi_difference @ theta
        theta += ALPHA * td_error * (mixing @ phi)
        w += ALPHA * (td_error + phi_difference @ w) * phi
        if step % PERIOD == 0:
            mixing = np.vstack([mixing, w])
            theta = np.append(theta, 0)
            w = np.zeros(FEATURE_COUNT)
        state = next_state


def train_all_runs(rng, steps, successors, thresholds, rewards, features):
    """Train all runs at once, on stacked chains from `sample_chain`."""
    mixing = np.zeros((RUN_COUNT, 0, FEATURE_COUNT))
    theta = np.zeros((RUN_COUNT, 0))
    w = np.zeros((RUN_COUNT, FEATURE_COUNT))
    runs = np.arange(RUN_COUNT)
    states = np.zeros(RUN_COUNT, int)
    phi = features[runs, states]
    for step in range(1, steps + 1):
        branches = (thresholds[runs, states] <= rng.random((RUN_COUNT, 1))).sum(axis=1)
        next_state = successors[runs, states, branches]
        next_phi = features[runs, next_state]
        phi_difference = GAMMA * next_phi - phi
        td_errors = rewards[runs, states] + np.vecdot(
            np.vecdot(mixing, phi_difference[:, None]), theta
        )
        theta += ALPHA * td_errors[:, None] * np.vecdot(mixing, phi[:, None])
        w += ALPHA * (td_errors + np.vecdot(phi_difference, w))[:, None] * phi
        if step % PERIOD == 0:
            mixing = np.hstack([mixing, w[:, None]])
            theta = np.pad(theta, [(0, 0), (0, 1)])
            w = np.zeros((RUN_COUNT, FEATURE_COUNT))
        states = next_state
        phi = next_phi


def main(mode, steps):
    """Print the rate in `mode`, with a budget of `steps` for each run."""
    rng = np.random.default_rng(0)
    runs = RUN_COUNT if mode == "batched" else 10  # The sequential rate does not depend on it.
    chains = [sample_chain(rng) for _ in range(runs)]
    stacked = [np.stack(parts) for parts in zip(*chains, strict=True)]
    start_time = time.perf_counter()
    if mode == "batched":
        train_all_runs(rng, steps, *stacked)
    else:
        for chain in chains:
            train_one_run(rng, steps, *chain)
    print(runs * steps / (time.perf_counter() - start_time))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
