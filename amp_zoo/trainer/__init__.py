"""`Trainer`, which Python programs and the command line both call, with its modes and summary."""

from amp_zoo.trainer.trainer import Trainer

__all__ = ["Trainer"]
