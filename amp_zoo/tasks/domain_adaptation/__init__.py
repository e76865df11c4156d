"""Unsupervised domain adaptation for semantic segmentation, by ProDA (Zhang et al., CVPR 2021).

A network learns from a labelled source domain, and then self-trains on an unlabelled target domain,
with pseudo-labels that class prototypes denoise. Start at `task.py` for the order of the stages,
and go on to `stages.py` for the losses of a step.
"""
