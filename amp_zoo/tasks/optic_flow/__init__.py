"""Self-supervised optic flow: learn each pixel's motion from unlabelled frames.

A network predicts the flow between two frames, the second frame is warped onto the first with it,
and the loss compares the two. Start reading at `task.py`, then `losses.py`, which has to run in
fp32. `data/datasets.py` lists a batch's keys.
"""
