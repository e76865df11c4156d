"""A cure is a set of edits, and `--patch` writes only those that a run has proved."""

import json
import linecache
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from amp_zoo.check.options import parse
from amp_zoo.check.runner.drafts import Draft
from amp_zoo.check.runner.patching import patched
from amp_zoo.diagnosis.finding import Edit
from tests.check import test_loop, test_state
from tests.check.helpers import NORM, PRELUDE, check_script, write
from tests.check.test_command import check
from tests.check.test_scripts import HALF_ANSWERS, needs_a_process

needs_patch = pytest.mark.skipif(not shutil.which("patch"), reason="needs the patch program")

INFERENCE = """
network = nn.Sequential(nn.Linear(8, 16), {}, nn.Linear(16, 4)).cuda().{}().eval()
with torch.no_grad():
    print(network({}).tolist())
"""
MODELS = {
    "an_expression": (
        NORM + "step(loss_of(nn.Sequential(model[0], Norm(), model[2])))",
        "x.float()",
    ),
    "a_loss": (
        """
        for _ in range(3):
            with torch.autocast("cuda"):
                loss = F.binary_cross_entropy(model(x).sigmoid(), y.abs())
            step(loss)
        """,
        "fp32",
    ),
    "a_layer": (
        """
        network = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), model).cuda()
        x[0, 0] = 1e5
        for _ in range(3):
            step(loss_of(network))
        """,
        "network[0].forward = ",
    ),
    "the_other_dtype": (
        INFERENCE.format("nn.LayerNorm(16)", "half", "(6e4 * x.sign()).half()"),
        ".bfloat16()",
    ),
    "one_cast": (
        "mask = torch.ones(32, 8, device='cuda')"
        + INFERENCE.format("nn.ReLU()", "half", "x.half() * mask"),
        ".to(torch.float16)",
    ),
    "bf16_for_numpy": (
        INFERENCE.format("nn.ReLU()", "bfloat16", "x.bfloat16()").replace("tolist", "cpu().numpy"),
        ".cpu().float().numpy()",
    ),
    "an_input_in_the_scripts_own_dtype": (
        """
        dtype = torch.float16
        model.to("cuda", dtype)
        batch = torch.randn(4, 8, device="cuda")
        with torch.no_grad():
            model(batch)
        """,
        'torch.randn(4, 8, device="cuda").to(dtype)',
    ),
    "a_cache": (
        """
        cache = torch.zeros(1, 4, 1, device="cuda")
        with torch.no_grad():
            query = model.bfloat16()(x.bfloat16())[None]
            F.scaled_dot_product_attention(query, cache[:, :2], cache[:, :2])
        """,
        'torch.zeros(1, 4, 1, device="cuda").to(torch.bfloat16)',
    ),
    "a_move_stays": (
        """
        with torch.no_grad():
            side = (300 + model.half()(x.half())).cpu()
            print((side.to("cuda") * side.to("cuda")).tolist())
        """,
        'side.to("cuda").float()',
    ),
    "adapters_alone": (
        """
        model.half()[0].requires_grad_(False)
        for _ in range(3):
            step(loss_of())
        """,
        "if weight.requires_grad:",
    ),
    "a_rounded_buffer": (
        """
        class Waves(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("rates", torch.linspace(0.3, 1, 8))
                self.out = nn.Linear(8, 8)
            def forward(self, positions):
                waves = (positions[:, None] * self.rates.float()).sin()
                return self.out(waves.to(self.out.weight.dtype))
        waves = Waves().cuda().bfloat16()
        with torch.no_grad():
            print(waves(torch.arange(2000, device="cuda")).tolist()[-1])
        """,
        "waves = Waves().cuda()\n",
    ),
}
# No edit cures these: they lack an optimiser, a second scaler, a checkpoint or a step.
ONLY_ADVISED = (
    "optimizer_step_bypasses_scaler-by_hand",
    "update_inside_accumulation-second_optimiser",
    "scaler_not_restored",
    "unscale_inside_accumulation-raises",
)
LOOPS = {k: x for k, x in (test_loop.FAULTY | test_state.FAULTY).items() if k not in ONLY_ADVISED}
WITHOUT_A_SCALER = PRELUDE.partition("def step")[0].replace("scaler =", "#")


def run_draft(path, draft):
    """Check a draft in this process, in the script's place."""
    original = path.read_bytes()
    path.write_bytes(draft.files[path])
    linecache.clearcache()
    try:
        return check_script(path)[0]
    finally:
        path.write_bytes(original)
        linecache.clearcache()


def first_cure_applied(code):
    uses_scaler = re.search(r"scaler|(?<!\.)step\(", code)
    path, _ = write(code, prelude=PRELUDE if uses_scaler else WITHOUT_A_SCALER)
    report, _ = check_script(path)
    finding = report.findings[0]
    assert finding.cures and not finding.cure_checked and "not run" in str(finding), report
    draft = Draft().edited(finding.cures[0].edits)
    return finding, run_draft(path, draft), draft


@pytest.mark.parametrize("name", LOOPS)
def test_the_cure_that_is_printed_for_a_loop_leaves_no_fault(name):
    _, after, draft = first_cure_applied(LOOPS[name])
    assert after.healthy, f"{draft.diff().decode()}\n{after}"


@pytest.mark.parametrize("name", MODELS)
def test_the_cure_that_is_printed_for_a_model_is_small_and_leaves_no_fault(name):
    code, expected = MODELS[name]
    finding, after, draft = first_cure_applied(code)
    assert after.healthy and after.half_flops_share > 0.25, f"{draft.diff().decode()}\n{after}"
    assert expected in finding.cure and b"amp_zoo" not in draft.diff(), finding


@pytest.mark.parametrize("change", ["boxes *= 1e6", "boxes[:, :1] *= 1e6", "boxes.mul_(1e6)"])
def test_no_cure_loses_a_change_in_place(change):
    path, _ = write(f"""
        def rescale(boxes):
            {change}
        with torch.no_grad():
            boxes = model.half()(x.half())
            rescale(boxes)
        largest = boxes.abs().max().item()
    """)
    cures = check_script(path)[0].findings[0].cures
    assert cures
    for draft in [Draft().edited(x.edits) for x in cures]:
        assert (
            b"run_in_fp32(rescale" not in draft.diff() and b"+    boxes = boxes" not in draft.diff()
        )
        assert change.encode() in draft.files[path]


def test_a_fault_that_a_cure_uncovers_is_cured_next():
    path, _ = write(
        test_loop.FAULTY["clip_before_unscale-by_norm"].replace("scaler.update()", "pass")
    )
    report = patched(
        check_script(path)[0], Path("a.patch").absolute(), lambda x: run_draft(path, x.draft)
    )
    added = [x[1:].strip() for x in Path("a.patch").read_text().splitlines()[2:] if x[0] == "+"]
    assert added == ["scaler.unscale_(optimizer)", "scaler.update()"]
    assert all(x.cure_checked for x in report.findings) and report.patch == "patch -p1 < a.patch"


def test_no_patch_is_written_if_the_run_with_it_proves_nothing():
    path, _ = write(
        test_loop.FAULTY["clip_before_unscale-by_norm"].rstrip() + "\n        open('gone')"
    )
    report = patched(check_script(path)[0], Path("a.patch"), lambda x: run_draft(path, x.draft))
    assert not (Path("a.patch").exists() or report.patch or report.findings[0].cure_checked)
    assert "No patch was written" in report.notes[0] and "FileNotFoundError" in report.notes[1]


@needs_patch
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"a = 1\r\nb = 2\r\n", b"a = 1\r\nb = 3\r\nc = 4\r\n"),
        (b"\xef\xbb\xbfa = 1\nb = 2", b"\xef\xbb\xbfa = 1\nb = 3\nc = 4"),
        (
            b"# coding: latin-1 \x0c\nb = 2 # \xe9\n",
            b"# coding: latin-1 \x0c\nb = 3\nc = 4 # \xe9\n",
        ),
    ],
    ids=["crlf", "bom_and_no_last_newline", "latin_1"],
)
def test_a_file_keeps_the_way_that_it_was_saved(old, new):
    (path := Path("my script.py").resolve()).write_bytes(old)
    diff = Draft().edited([Edit(str(path), (2, 4), (2, 5), "3\nc = 4")]).diff()
    subprocess.run(["patch", "-p1", "--binary"], input=diff, check=True)
    assert path.read_bytes() == new


def test_edits_keep_tabs_comments_strings_and_wide_characters():
    code = '''
def train():
\tfor _ in range(3):
\t\tloss = F.mse_loss(model(x), y) + 0 * len("""é
  """)  # stays
\t\tstep(loss)
train()
'''
    _, after, draft = first_cure_applied(code)
    assert after.healthy and after.half_flops_share == 1
    assert (
        '\t\t\tloss = F.mse_loss(model(x), y) + 0 * len("""é\n  """)  # stays'
        in next(iter(draft.files.values())).decode()
    )


@needs_patch
@pytest.mark.slow
def test_the_command_patches_an_imported_file_and_changes_none():
    Path("net.py").write_text(f"import torch\nfrom torch import nn\n{NORM}")
    write("from net import Norm\nstep(loss_of(nn.Sequential(model[0], Norm(), model[2])))")
    before = Path("net.py").read_bytes(), Path("train.py").read_bytes()
    result, report = check("--patch", "a.patch", "train.py")
    assert result.returncode == 1 and [x["cure_checked"] for x in report["findings"]] == [True]
    assert (Path("net.py").read_bytes(), Path("train.py").read_bytes()) == before
    assert not any(b"float" in x.read_bytes() for x in Path().glob("__pycache__/net*"))
    subprocess.run(report["patch"], shell=True, check=True)
    probe = "import torch, net; assert net.Norm()(torch.ones(4).half()).mean() > 0.9"
    subprocess.run([sys.executable, "-c", probe], check=True)


@needs_patch
@pytest.mark.slow
def test_a_notebook_is_patched_in_its_cell():
    sources = [
        PRELUDE,
        f"%matplotlib inline\n{NORM}",
        "step(loss_of(nn.Sequential(model, Norm())))",
    ]
    cells = [{"cell_type": "code", "source": x.splitlines(True)} for x in sources]
    Path("a.ipynb").write_text(json.dumps({"cells": cells}, indent=1) + "\n")
    subprocess.run(check("--patch", "a.patch", "a.ipynb")[1]["patch"], shell=True, check=True)
    assert check("a.ipynb")[0].returncode == 0


@pytest.mark.parametrize("option", ["--write", "--fix"])
def test_a_run_that_changes_files_or_the_model_is_not_patched(option, capsys):
    with pytest.raises(SystemExit):
        parse(["--patch", "a.patch", option, "train.py"])
    assert option in capsys.readouterr().err


CURABLE = [
    pytest.param(path, marks=[pytest.mark.learning] * needs_a_process(path), id=path.stem)
    for path, answer in HALF_ANSWERS.items()
    if "cure" in answer and answer["class"] != "speed or memory"
]


@pytest.mark.slow
@pytest.mark.skipif(not CURABLE, reason="AMP_ZOO_TEST_HALF_SCRIPTS names no folder of scripts")
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("original", CURABLE or [None])
def test_a_script_that_runs_in_half_is_cured(original):
    path = Path(shutil.copy(original, ".")).resolve()
    if needs_a_process(path):
        assert check("--patch", "a.patch", path)[1]["patch"]
    else:
        report = check_script(path)[0]
        assert patched(report, Path("a.patch").absolute(), lambda x: run_draft(path, x.draft)).patch
