"""Tune Sarsa on mountain car with Optuna, then score the best options on new seeds."""

import sys
import tempfile

import optuna

from rlwire.experiment import run

TASK = {"agent": "sarsa", "env": "mountain-car", "episodes": 20, "max_steps": 1_000}
MIN_RETURN = -1_000.0  # The return of an episode that never reaches the goal.


def score_trial(trial: optuna.Trial) -> float:
    options = {
        "alpha": trial.suggest_float("alpha", 1e-4, 1.0, log=True),
        "lambda": trial.suggest_float("lambda", 0.0, 1.0),
    }
    with tempfile.TemporaryDirectory() as output_directory:
        results = run(**TASK, agent_options=options, runs=10, out=output_directory, picture=False)
        # A diverged run has few episodes, so a plain mean would hide it.
        if (results.runs["outcome"] == "diverged").any():
            return MIN_RETURN
        return float(results.episodes["return"].mean())


if __name__ == "__main__":
    search = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    search.optimize(score_trial, n_trials=int(sys.argv[1]) if sys.argv[1:] else 50)
    # Selection biases the best trial's score upward, so measure it again with other seeds.
    final = run(**TASK, agent_options=search.best_params, runs=30, seed=1)
    print(f"{search.best_params} scores {final.episodes['return'].mean():.1f} in {final.folder}")
