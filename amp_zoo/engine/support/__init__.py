"""Helpers of the step, the loop and the tasks. None is needed to understand the step."""
