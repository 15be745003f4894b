"""python examples/python/fourier_selection.py

Trains Sarsa on acrobot, plots its Fourier weights by coefficient, keeps the quarter of the features
with the largest weights, and trains again on those. It writes to fourier-selection/.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from rlwire.experiment import run

OUTPUT_DIRECTORY = Path("fourier-selection")
ORDER = 3
PLOTTED_FEATURE_COUNT = 80


def train_sarsa(name, seed, **basis_options):
    results = run(
        "sarsa",
        "acrobot",
        agent_options={"order": ORDER, **basis_options},
        runs=5,
        episodes=60,
        max_steps=1_000,
        seed=seed,
        save_agents=True,
        picture=False,
        out=OUTPUT_DIRECTORY / name,
    )
    late_episodes = results.episodes[results.episodes["episode"] >= 40]
    print(f"{name}: {late_episodes['steps'].mean():.0f} steps on average in the last 20 episodes")
    return results


def plot_weights(coefficients, magnitudes, kept_count):
    """The arguments are in descending order of magnitude."""
    figure = Figure(figsize=(12, 4), layout="constrained")
    axes = figure.subplots()
    labels = [",".join(map(str, row)) for row in coefficients[:PLOTTED_FEATURE_COUNT]]
    colors = ["C0" if index < kept_count else "lightgray" for index in range(len(labels))]
    axes.bar(labels, magnitudes[: len(labels)], color=colors)
    axes.tick_params("x", labelrotation=90, labelsize=7)
    axes.set(
        xlabel="coefficient vector c (gray if dropped)", ylabel="largest |weight|", xmargin=0.01
    )
    figure.savefig(OUTPUT_DIRECTORY / "weights.png")


def main():
    agent = train_sarsa("all", seed=0).load_agent()
    magnitudes = np.abs(agent.weights).max(axis=0)  # `weights` has a row for each action.
    ranking = np.argsort(-magnitudes)
    coefficients = agent.basis.coefficients[ranking]
    kept_count = len(coefficients) // 4
    plot_weights(coefficients, magnitudes[ranking], kept_count)
    # Other seeds, so that the subset is not scored on the runs that chose it.
    train_sarsa("quarter", seed=1, coefficients=coefficients[:kept_count])


if __name__ == "__main__":
    main()
