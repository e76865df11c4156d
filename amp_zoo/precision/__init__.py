"""Autocast, the fp32 set and the loss scale. Knows nothing of tasks or training loops."""
