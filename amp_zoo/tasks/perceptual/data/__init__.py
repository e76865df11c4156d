"""Find, read, degrade and batch images. Start at `datasets.py`."""
