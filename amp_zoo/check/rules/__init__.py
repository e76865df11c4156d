"""The rules: each follows the loop's events, and finds one family of faults.

A finding needs evidence of harm in this run. A departure from the textbook that did none is a note.
"""
