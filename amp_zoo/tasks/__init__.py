"""One folder for each task. No task imports another."""
