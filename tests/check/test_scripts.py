"""Whole scripts with known answers. `AMP_ZOO_TEST_SCRIPTS` names a folder of further ones."""

import json
import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.check.helpers import watch_script
from tests.check.test_command import check

OWN = Path(__file__).parent / "scripts"
OUTSIDE = Path(os.environ.get("AMP_ZOO_TEST_SCRIPTS", "unset")).resolve()
# These keep global state, so each script of theirs needs a process of its own.
FRAMEWORK = re.compile(r"^(?:from|import) (\w*lightning|accelerate|transformers|hydra)\b", re.M)
OUR_NAMES = {"little_runs_in_half": "nothing_in_half"}
QUICK = ("hydra_forecaster", "lit_autoencoder", "run_intent_no_trainer")


def cases(folder):
    answers = json.loads((folder / "answers.json").read_text()) if folder.is_dir() else {}
    return {folder / f"{name}.py": answer for name, answer in answers.items()}


ANSWERS = cases(OWN / "symptoms") | cases(OWN / "styles") | cases(OUTSIDE)
PLAIN = [x for x in ANSWERS if x.parent.name != "styles" and not FRAMEWORK.search(x.read_text())]


def assert_right(report, answer):
    assert report["status"] == ("faulty" if answer["faulty"] else "healthy"), report
    lines = [int(x["location"].rpartition(":")[2]) for x in report["findings"]]
    assert set(lines) <= set(answer["lines"]), report
    if answer["faulty"]:
        kinds = [x["kind"] for x in report["findings"]]
        assert OUR_NAMES.get(answer["kind"], answer["kind"]) in kinds, report


@pytest.mark.parametrize("path", PLAIN, ids=lambda x: x.stem)
def test_a_script_that_insists_on_cuda_gets_its_answer(path):
    code = path.read_text().replace('"cuda" if torch.cuda.is_available() else "cpu"', '"cuda"')
    Path(path.name).write_text(code)
    assert_right(watch_script(Path(path.name).resolve())[0].to_dict(), ANSWERS[path])


@pytest.mark.parametrize(
    "path",
    [pytest.param(x, marks=() if x.stem in QUICK else pytest.mark.learning) for x in ANSWERS],
    ids=lambda x: x.stem,
)
def test_the_command_gives_a_script_its_answer(path):
    for package in FRAMEWORK.findall(path.read_text()):
        if not find_spec(package):
            pytest.skip(f"needs {package}")
    result, report = check(path)
    assert_right(report, ANSWERS[path])
    assert result.returncode == ANSWERS[path]["faulty"]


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
    _, fixed = check("--fix", "train.py")
    losses = json.loads(Path("losses.json").read_text())
    assert fixed["steps"] == 20 and 0 < losses[-1] < losses[0] / 4
