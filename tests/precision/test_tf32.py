import operator

import pytest
import torch

import amp_zoo
from amp_zoo.precision.tf32 import tf32_allowed
from tests.engine.toys import Classifier, fit

FLAGS = [
    *("cuda.matmul.allow_tf32", "cudnn.allow_tf32", "fp32_precision", "cudnn.fp32_precision"),
    *("cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"),
    *("mkldnn.fp32_precision", "mkldnn.matmul.fp32_precision", "mkldnn.conv.fp32_precision"),
]
SETTINGS = [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cuda.matmul.allow_tf32 = True; backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.allow_tf32 = False; backends.fp32_precision = 'tf32'",
]


def read_flags():
    """Where the two sets disagree, reading an old flag raises. That must come back too."""

    def read(getter):
        try:
            return getter(torch.backends)
        except RuntimeError:
            return "raises"

    flags = {name: read(operator.attrgetter(name)) for name in FLAGS}
    return flags | {"matmul_precision": read(lambda _: torch.get_float32_matmul_precision())}


@pytest.fixture(autouse=True)
def torchs_defaults():
    def reset():
        torch.backends.fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cuda.matmul.fp32_precision = "none"
        torch.backends.mkldnn.matmul.fp32_precision = "none"

    reset()
    yield
    reset()


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("setting", SETTINGS)
def test_both_sets_of_flags_agree_in_the_block_and_come_back_after_it(setting, allowed):
    exec(setting, {"torch": torch, "backends": torch.backends})
    before = read_flags()
    with tf32_allowed(allowed):
        inside = read_flags()
    assert inside["cuda.matmul.allow_tf32"] is inside["cudnn.allow_tf32"] is allowed
    for op in ("cuda.matmul", "cudnn.conv", "cudnn.rnn"):
        assert inside[f"{op}.fp32_precision"] == ("tf32" if allowed else "ieee")
    assert inside["mkldnn.matmul.fp32_precision"] == "ieee"
    assert read_flags() == before


def test_diagnose_and_trainer_work_after_the_new_flag_which_still_rules_afterwards():
    torch.backends.fp32_precision = "tf32"
    assert amp_zoo.diagnose(torch.nn.Linear(2, 2), lambda model: model(torch.ones(2)).sum()).healthy
    assert fit(Classifier(), steps=1)["status"] == "finished"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"
