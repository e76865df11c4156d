"""Mask R-CNN and Keypoint R-CNN, which differ only in their last head."""
