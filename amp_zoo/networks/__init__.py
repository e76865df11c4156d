"""Backbones and pretrained weights that tasks share. Knows no task."""
