"""A run on disk: its config, folder, log, state and checkpoints. Only `checkpoint` needs torch."""
