"""Image reconstruction and restoration with a perceptual loss.

A U-Net predicts a clean image, and the loss compares a frozen network's features of the prediction
and of the target. Start reading at `task.py`, then `losses.py`. `data/datasets.py` lists a batch's
keys.
"""
