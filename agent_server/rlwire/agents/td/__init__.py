"""TD prediction, with the learning rules that IBP-V also uses."""
