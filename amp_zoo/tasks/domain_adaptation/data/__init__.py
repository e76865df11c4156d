"""The data of domain adaptation. Start at `datasets.py`, which lists the keys of a batch."""
