"""Prototypical domain adaptation for segmentation (ProDA: Zhang et al., 2021)."""
