"""Image reconstruction and restoration with a perceptual loss."""
