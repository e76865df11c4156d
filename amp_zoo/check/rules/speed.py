"""Note what keeps AMP from being any faster: waiting for data, or a card without tensor cores."""

import time

import torch

from amp_zoo.check.record import Results
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.diagnosis.finding import Note
from amp_zoo.precision.devices import lacks_tensor_cores
from amp_zoo.probe.events import Update

_NOTABLE_FRACTION = 0.3
_LEAST_SECONDS = 1.0
_FIRST_STEP = 3  # those before it start the workers, and are diagnosed


class Speed(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._start: float | None = None
        self._waited = self._waited_until_step = self._elapsed = 0.0

    def on_wait(self, seconds: float) -> None:
        if self._start is not None:
            self._waited += seconds

    def after_step(self, update: Update) -> None:
        if self._start is not None:
            self._elapsed, self._waited_until_step = time.perf_counter() - self._start, self._waited
        elif self.loop.steps >= _FIRST_STEP:
            self._start = time.perf_counter()

    def on_end(self) -> Results:
        waited, elapsed = self._waited_until_step, self._elapsed
        if waited > max(_LEAST_SECONDS, _NOTABLE_FRACTION * elapsed):
            yield Note(
                "data_wait",
                f"The loop waited for data {waited / elapsed:.0%} of the time ({waited:.1f} s of "
                f"{elapsed:.1f} s), which AMP cannot shorten. Try more DataLoader workers.",
            )
        device = torch.device(self.recorder.device_type)
        if self.loop.uses_autocast and lacks_tensor_cores(device):
            yield Note(
                "no_tensor_cores",
                f"This {torch.cuda.get_device_name(device)} has no tensor cores. AMP saves memory "
                "on it, but may be no faster than fp32.",
            )
