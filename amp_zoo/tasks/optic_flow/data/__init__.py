"""Find, read and batch frames and their true flow. Start at `datasets.py`."""
