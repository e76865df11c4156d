"""What runs in which precision. Knows nothing of tasks or training."""
