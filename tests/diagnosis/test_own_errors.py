"""An error in the diagnoser's own measuring must never become a verdict on the model."""

import pytest
import torch

import amp_zoo
from amp_zoo.diagnosis import values
from amp_zoo.diagnosis.ranges import Ranges
from tests.diagnosis import models


@pytest.fixture
def no_float64(monkeypatch):
    """Behave like MPS, which has no float64."""

    def refuse(tensor):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    monkeypatch.setattr(torch.Tensor, "double", refuse)


def test_an_overflow_is_called_that_on_a_device_without_float64(no_float64):
    report = amp_zoo.diagnose(*models.CASES["squares_overflow_silently"].build())
    assert [(x.module, x.kind) for x in report.findings] == [("suspect", "overflow")]


def test_rounding_in_any_range_keeps_the_range_of_fp32():
    exact = torch.tensor([0.0, 1 + 2**-12, 3e38, -1e-30, 70000.1, torch.inf])
    mantissa, exponent = torch.frexp(exact.double())
    expected = torch.ldexp(mantissa.half().double(), exponent).float()
    assert torch.equal(values.rounded_in_any_range(exact, torch.float16), expected)


def test_a_failed_measurement_is_no_verdict(monkeypatch):
    def fail(*_):
        raise TypeError("a kernel is missing")

    monkeypatch.setattr(values, "rounded_in_any_range", fail)
    report = amp_zoo.diagnose(*models.CASES["squares_overflow_silently"].build())
    assert (report.findings, report.cured) == ([], False)
    assert "a kernel is missing" in report.notes[0] and "its own limit" in report.notes[0]


def test_a_failed_measurement_that_the_model_swallows_is_no_verdict(monkeypatch):
    def careful(_, x):
        try:
            return x.relu()
        except Exception:
            return x * torch.nan

    def fail_on_relu(self, call, *_):
        assert call.op != "relu" or call.module != "suspect"

    monkeypatch.setattr(Ranges, "_see", fail_on_relu)
    assert amp_zoo.diagnose(*models.around(careful)).status == "inconclusive"


def test_a_half_kernel_that_only_the_cpu_lacks_is_no_fault():
    report = amp_zoo.diagnose(*models.around(lambda _, x: torch.rrelu(x, training=True)))
    assert (report.status, report.findings) == ("inconclusive", [])
    assert "a GPU may have" in report.notes[0]
