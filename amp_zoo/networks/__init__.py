"""Pretrained weights and ImageNet's normalisation, for all tasks. It imports no task."""
