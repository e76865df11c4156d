"""Self-supervised optic flow."""
