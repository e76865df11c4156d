"""What all tasks share to take a user's network, extra loss terms and augmentation.

`config.py` has the three keys, and needs no torch. `building.py` instantiates a part and gives it a
trial run. `network.py`, `losses.py` and `augment.py` add what each kind of part needs. It imports
no task: each task states its own contracts, which docs/own_parts.md lists.
"""
