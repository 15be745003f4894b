"""Sarsa(λ) over sampled proto-value functions in plain NumPy and SciPy. Prints steps a second.

usage: numpy_pvf.py mountain-car|acrobot NODES FEATURES ALPHA SECONDS

The time excludes building the basis, as it does for rlwire.
"""

import sys
import time

import gymnasium as gym
import numpy as np
from scipy import linalg
from scipy.spatial import KDTree

NEIGHBOUR_COUNT = 30
TRACE_DECAY = 0.9

env_name = sys.argv[1]
node_count = int(sys.argv[2])
feature_count = int(sys.argv[3])
alpha = float(sys.argv[4])
seconds = float(sys.argv[5])
env = gym.make({"mountain-car": "MountainCar-v0", "acrobot": "Acrobot-v1"}[env_name]).unwrapped
high = np.array([0.6, 0.07] if env_name == "mountain-car" else [np.pi, np.pi, 4 * np.pi, 9 * np.pi])
low = np.array([-1.2, -0.07]) if env_name == "mountain-car" else -high
rng = np.random.default_rng(0)
env.reset(seed=0)

samples = []
for _ in range(500):
    env.state = rng.uniform(low, high)
    for _ in range(20):
        samples.append(np.array(env.state))
        _, _, terminated, _, _ = env.step(rng.integers(3))
        if terminated:
            break
scales = 1 / np.std(samples, axis=0)
samples = samples * scales
node_indices = [0]
squared_distances = np.full(len(samples), np.inf)
while len(node_indices) < node_count:
    squared_distances = np.minimum(
        squared_distances, ((samples - samples[node_indices[-1]]) ** 2).sum(axis=1)
    )
    node_indices.append(squared_distances.argmax())
tree = KDTree(samples[node_indices])
distances, neighbours = tree.query(samples[node_indices], range(2, NEIGHBOUR_COUNT + 2))
graph = np.zeros((node_count, node_count))
radii = distances[:, -1]
graph[np.arange(node_count)[:, None], neighbours] = np.exp(
    -(distances**2) / (radii[:, None] * radii[neighbours])
)
graph = np.maximum(graph, graph.T)
sqrt_degrees = np.sqrt(graph.sum(axis=1))
_, eigenvectors = linalg.eigh(np.eye(node_count) - graph / np.outer(sqrt_degrees, sqrt_degrees))
eigenvectors = eigenvectors[:, :feature_count]
eigenvectors = np.ascontiguousarray(eigenvectors / np.abs(eigenvectors).max(axis=0))


def compute_features():
    """Return the eigenvectors, interpolated at the environment's state."""
    distances, neighbours = tree.query(np.asarray(env.state) * scales, NEIGHBOUR_COUNT)
    weights = np.exp(-4 * (distances / distances[-1]) ** 2)
    return weights @ eigenvectors[neighbours] / weights.sum()


weights = np.zeros((3, feature_count))
step_count = 0
start_time = time.perf_counter()
while time.perf_counter() - start_time < seconds:
    env.reset()
    trace = np.zeros_like(weights)
    phi = compute_features()
    action = int(np.argmax(weights @ phi))
    for _ in range(1_000):
        _, reward, done, _, _ = env.step(action)
        step_count += 1
        next_phi = compute_features()
        values = weights @ next_phi
        next_action = int(np.argmax(values))
        td_error = reward + (0 if done else values[next_action]) - weights[action] @ phi
        trace *= TRACE_DECAY
        trace[action] += phi
        weights += (alpha * td_error) * trace
        phi = next_phi
        action = next_action
        if done:
            break
print(round(step_count / (time.perf_counter() - start_time)))
