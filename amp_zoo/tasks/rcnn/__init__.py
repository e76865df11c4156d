"""Instance segmentation and keypoint detection, with torchvision's Mask R-CNN and Keypoint R-CNN.

The two differ only in their last head, so they share all code. Start at `task.py`, and go on to
`model.py`. There is no `losses.py`, since torchvision's models compute all five losses.
"""
