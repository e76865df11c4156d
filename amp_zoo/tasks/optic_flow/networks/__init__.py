"""The flow networks. `base.py` says what all of them take and return."""
