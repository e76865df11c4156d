"""The Hydra configs, installed as `amp_zoo.conf`."""
