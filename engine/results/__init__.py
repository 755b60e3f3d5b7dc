"""Results, the decision function, and the files that store results."""
