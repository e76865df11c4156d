"""The diagnoser on cases that were labelled before it saw them. Its first score was 29 of 30."""

import pytest

import amp_zoo
from tests.diagnosis.fresh_cases import CASES, plain_errors

pytestmark = pytest.mark.slow


def installed_case(name):
    for library in CASES[name].needs:
        pytest.importorskip(library)
    return CASES[name]


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_the_module_and_the_cure_are_right(name):
    case = installed_case(name)
    report = amp_zoo.diagnose(*case.build(), dtype=case.dtype)
    assert report.healthy == (not case.faulty), report
    if case.faulty:
        named = {x.module for x in report.findings} | set(report.keep_fp32)
        assert named & set(case.modules), report
        assert all(error < 0.05 for error in plain_errors(case, report.keep_fp32)), report


@pytest.mark.parametrize("name", CASES)
def test_plain_runs_still_give_the_label(name):
    """A new release of a library may cure a fault, or bring one."""
    case = installed_case(name)
    if not case.faulty:
        assert all(error < 0.02 for error in plain_errors(case))
        return
    assert all(error < 0.05 for error in plain_errors(case, case.modules))
    try:
        errors = plain_errors(case)
    except (RuntimeError, ValueError):  # the cured run did not raise, so autocast is the cause
        return
    assert not all(error < 0.25 for error in errors)
