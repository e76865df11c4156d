import importlib.util
import json
import os
from pathlib import Path

import pytest
import torch

import amp_zoo
from tests.diagnosis.models import CASES

FOLDER = Path(os.environ.get("AMP_ZOO_TEST_CASES", "unset")).resolve()
ANSWERS = json.loads((FOLDER / "answers.json").read_text()) if FOLDER.is_dir() else {}


def check(model, loss_fn, dtype, faults):
    report = amp_zoo.diagnose(model, loss_fn, dtype)
    assert sorted(str(x.module) for x in report.findings) == sorted(map(str, faults)), report
    assert all(x.kind in faults[x.module] for x in report.findings), report
    assert report.healthy == (not faults)
    assert report.passes <= (25 if faults else 8)
    if faults and None not in faults:
        assert report.cured
        assert amp_zoo.diagnose(model, loss_fn, dtype, report.keep_fp32).healthy


@pytest.mark.parametrize("name", CASES)
def test_each_fault_is_named_once_and_cured(name):
    check(*CASES[name].build(), CASES[name].dtype, CASES[name].faults)


@pytest.mark.skipif(not ANSWERS, reason="AMP_ZOO_TEST_CASES does not name a folder of cases")
@pytest.mark.parametrize("name", ANSWERS or [None])
def test_cases_from_outside(name):
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    answer = ANSWERS[name]
    faults = dict.fromkeys(answer["modules"], answer["kinds"])
    check(*module.build(), getattr(torch, answer["dtype"]), faults)


@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_same_answers(name):
    if CASES[name].dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        pytest.skip("needs a GPU with bf16")
    with torch.device("cuda"):
        check(*CASES[name].build(), CASES[name].dtype, CASES[name].faults)
