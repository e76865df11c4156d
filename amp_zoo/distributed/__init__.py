"""Training in several processes under torchrun, and stopping them by a signal."""
