"""Why half precision fails on a model, and what cures it. Start reading at `diagnose.py`."""
