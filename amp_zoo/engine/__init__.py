"""One training step and one loop for every task and precision.

Read `task.py` for what a task provides, `step.py` for the AMP step, and then `loop.py`.
"""
