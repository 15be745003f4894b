"""Statistics over runs, and the terminal summary, plots and report that present them.

Data flows through the packages in this order:

- `aggregation` streams the rows of a results directory into per-run means and curves.
- `ranking` groups configurations by task, scores them and compares them.
- `inference` has the confidence intervals and hypothesis tests that `ranking` uses.
- `summary`, `plots` and `report` format the outcome.
"""
