"""One training step and one loop for every task and precision."""
