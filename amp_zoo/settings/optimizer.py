"""The typed keys of a task's `optimizer` and `schedule`."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from amp_zoo.settings.schema import Fraction, Settings


class OptimizerConfig(Settings):
    name: Literal["adam", "adamw", "sgd"]
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    momentum: float = Field(ge=0, lt=1)


class ScheduleConfig(Settings):
    """The learning rate's course in a stage, after a linear warm-up.

    `cosine`, `poly` and `exponential` fall from the fraction `decay_from` of the stage down to
    `final_factor`. `steps` multiplies by 0.1 at each fraction in `milestones`.
    """

    name: Literal["constant", "cosine", "poly", "exponential", "steps"]
    warmup_steps: NonNegativeInt
    decay_from: float = Field(ge=0, lt=1)
    final_factor: Fraction
    milestones: tuple[Fraction, ...]
