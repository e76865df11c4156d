"""Typed config sections and dotted keys. Without torch, so that a wrong key shows at once."""
