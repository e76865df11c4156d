"""Whole scripts with known answers.

`AMP_ZOO_TEST_SCRIPTS` and `AMP_ZOO_TEST_HALF_SCRIPTS` name folders of further ones.
"""

import json
import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from amp_zoo.check.options import parse
from tests.check.helpers import check_script, watch_script, write
from tests.check.test_command import check

OWN = Path(__file__).parent / "scripts"
OUTSIDE = Path(os.environ.get("AMP_ZOO_TEST_SCRIPTS", "unset")).resolve()
IN_HALF = Path(os.environ.get("AMP_ZOO_TEST_HALF_SCRIPTS", "unset")).resolve()
# These keep global state, so each script of theirs needs a process of its own.
FRAMEWORK = re.compile(
    r"^(?:from|import) (\w*lightning|accelerate|transformers|diffusers|hydra)\b", re.M
)
OUR_NAMES = {"little_runs_in_half": "nothing_in_half"}
QUICK = ("run_intent_no_trainer",)


def cases(folder):
    answers = json.loads((folder / "answers.json").read_text()) if folder.is_dir() else {}
    return {folder / x.get("file", f"{name}.py"): x for name, x in answers.items()}


def needs_a_process(path):
    return path.suffix != ".py" or bool(FRAMEWORK.search(path.read_text()))


ANSWERS = cases(OWN / "symptoms") | cases(OWN / "styles") | cases(OUTSIDE)
HALF_ANSWERS = cases(IN_HALF)
EITHER_DEVICE = '"cuda" if torch.cuda.is_available() else "cpu"'
PLAIN = [x for x in ANSWERS if EITHER_DEVICE in x.read_text() and not needs_a_process(x)]


def checked(path, options=(), arguments=(), by_command=False):
    """Return a script's report. Where it can, it spares the time that a new process takes."""
    for package in FRAMEWORK.findall(path.read_text()):
        if not find_spec(package):
            pytest.skip(f"needs {package}")
    if not (by_command or needs_a_process(path)):
        steps = parse([*options, str(path)]).steps
        return check_script(path, *arguments, steps=steps)[0].to_dict()
    result, report = check(*options, path, *arguments)
    assert result.returncode == ["healthy", "faulty", "not_checked"].index(report["status"])
    return report


def assert_right(report, answer):
    assert report["status"] == ("faulty" if answer["faulty"] else "healthy"), report
    lines = [int(x["location"].rpartition(":")[2]) for x in report["findings"]]
    assert set(lines) <= set(answer["lines"]), report
    if answer["faulty"] and "kind" in answer:
        kinds = [x["kind"] for x in report["findings"]]
        assert OUR_NAMES.get(answer["kind"], answer["kind"]) in kinds, report


# CI gives every script to the check, below. So here, under `watch`, it takes one in five.
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(x, marks=pytest.mark.learning if n % 5 else pytest.mark.slow)
        for n, x in enumerate(PLAIN)
    ],
    ids=lambda x: x.stem,
)
def test_a_script_that_insists_on_cuda_gets_its_answer(path):
    code = path.read_text().replace(EITHER_DEVICE, '"cuda"')
    Path(path.name).write_text(code)
    assert_right(watch_script(Path(path.name).resolve())[0].to_dict(), ANSWERS[path])


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    "path",
    [pytest.param(x, marks=() if x.stem in QUICK else pytest.mark.slow) for x in ANSWERS],
    ids=lambda x: x.stem,
)
def test_the_check_gives_a_script_its_answer(path):
    assert_right(checked(path), ANSWERS[path])


@pytest.mark.learning
@pytest.mark.parametrize(
    "path", [x for x in ANSWERS if not needs_a_process(x)], ids=lambda x: x.stem
)
def test_the_whole_command_gives_the_same_answer(path):
    assert_right(checked(path, by_command=True), ANSWERS[path])


def assert_right_in_half(path, by_command=False):
    answer = HALF_ANSWERS[path]
    options = answer.get("check_args", [])
    report = checked(path, options, answer.get("args", ()), by_command)
    if "--steps" in options:
        assert report["stopped"] and report["steps"] == parse([*options, "train.py"]).steps
    # What costs only time or memory, or would fail only at its real size, may be a note.
    may_be_a_note = answer["class"] == "speed or memory" or "--small" in answer.get("args", ())
    if answer["faulty"] and may_be_a_note and not report["findings"]:
        named = re.findall(rf"{path.name}:(\d+)", " ".join(report["notes"]))
        assert report["status"] == "healthy" and {*map(int, named)} & {*answer["lines"]}, report
    else:
        assert_right(report, answer)


def half_case(path):
    downloads = "from_pretrained" in path.read_text()  # which only a `learning` test may
    return pytest.param(path, marks=[pytest.mark.slow, *[pytest.mark.learning] * downloads])


@pytest.mark.skipif(not HALF_ANSWERS, reason="AMP_ZOO_TEST_HALF_SCRIPTS names no folder of scripts")
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("path", [*map(half_case, HALF_ANSWERS)] or [OWN], ids=lambda x: x.stem)
def test_a_script_that_runs_in_half_gets_its_answer(path):
    assert_right_in_half(path)


@pytest.mark.learning
@pytest.mark.cuda(real=True)
@pytest.mark.parametrize("path", [*ANSWERS, *HALF_ANSWERS], ids=lambda x: x.stem)
def test_a_gpu_gives_the_same_answer(path):
    if path in HALF_ANSWERS:
        assert_right_in_half(path, by_command=True)
    else:
        assert_right(checked(path, by_command=True), ANSWERS[path])


@pytest.mark.slow
def test_under_accelerate_the_cure_for_a_missing_scaler_is_accelerates():
    write("""
        from accelerate import Accelerator
        accelerator = Accelerator()
        model, optimizer = accelerator.prepare(model, optimizer)
        accelerator.backward(1e-7 * loss_of(model))
        optimizer.step()
    """)
    (finding,) = check("train.py")[1]["findings"]
    assert 'Accelerator(mixed_precision="fp16")' in finding["cure"]
    compile(finding["cure"], "cure", "exec")


FLAN_T5 = """
import json
import transformers

name = "google/flan-t5-small"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
words = "apple river stone cloud tiger paper music garden".split()
pairs = [(f"Repeat the last word twice: {a} and {b}", f"{b} {b}!") for a in words for b in words]
arguments = transformers.Seq2SeqTrainingArguments(
    "out", fp16=True, max_steps=20, learning_rate=3e-4, per_device_train_batch_size=4,
    logging_steps=4, save_strategy="no", report_to=[],
)
trainer = transformers.Seq2SeqTrainer(
    model, arguments, data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
    train_dataset=[tokenizer(text, text_target=answer) for text, answer in pairs],
)
trainer.train()
json.dump([x["loss"] for x in trainer.state.log_history if "loss" in x], open("losses.json", "w"))
"""


@pytest.mark.learning
def test_flan_t5_under_the_hugging_face_trainer_is_diagnosed_and_learns_with_the_fix():
    pytest.importorskip("transformers")
    Path("train.py").write_text(FLAN_T5)
    _, report = check("train.py")
    (finding,) = report["findings"]
    assert (finding["kind"], finding["location"]) == ("overflow", "train.py:18")
    assert finding["module"].endswith(".wo") and report["skipped_steps"] == report["steps"]
    _, fixed = check("--fix", "--write", "train.py")
    losses = json.loads(Path("losses.json").read_text())
    assert fixed["steps"] == 20 and 0 < losses[-1] < losses[0] / 4
