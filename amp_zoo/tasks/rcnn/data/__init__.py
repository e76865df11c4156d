"""The data of the R-CNNs. Start at `datasets.py`, which lists the keys of a batch."""
