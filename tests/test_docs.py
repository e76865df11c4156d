import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest

from amp_zoo.cli.main import main
from tests.helpers import random_if_offline

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_python_examples_run(name):
    exec(EXAMPLES[name], {"__name__": "example"})


def commands_in(text):
    blocks = "".join(re.findall(r"```bash\n(.*?)```", text, re.DOTALL)).replace("\\\n", " ")
    return re.findall(
        r"^(?:python -m amp_zoo|scripts/run) (.*?)(?:  # (.*))?$", blocks, re.MULTILINE
    )


SYMPTOMS = {
    section.splitlines()[0]: commands_in(section)
    for section in (ROOT / "docs/troubleshooting.md").read_text().split("\n## ")
    if commands_in(section)
}


# diagnosis/test_runs.py and check/scripts/symptoms provoke these two at smaller sizes.
LONG = ("My flow network does not learn", "My perceptual loss crashes, or the output is noise")


@pytest.mark.parametrize(
    "symptom", [pytest.param(x, marks=[pytest.mark.learning] * (x in LONG)) for x in SYMPTOMS]
)
def test_troubleshooting_commands_print_and_exit_as_their_comments_say(symptom, capsys):
    for command, comment in SYMPTOMS[symptom]:
        text = comment.removeprefix("fails: ")
        assert text
        arguments = random_if_offline(shlex.split(command))
        assert main(["device=cpu", *arguments]) == (0 if text == comment else 1), command
        assert text in " ".join("".join(capsys.readouterr()).split()), command


# A command that reads the user's files is refused for the lack of them, and for nothing else.
USERS_FILES = re.compile(r"Error: (data\.\w+|checkpoint|resume|input): \S+ does not exist\.")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_keys_and_choices_of_each_command_exist(page, capsys):
    Path("examples").symlink_to(ROOT / "examples")
    for command, _ in commands_in(page.read_text()):
        if "sweeper=optuna" in command and not find_spec("optuna"):
            continue  # an extra
        one_seed = re.sub(r"\bseed=\d+(,\d+)+", "seed=0", command)  # each job takes a while
        code = main(["--cfg", "job", *shlex.split(one_seed)])
        assert code == (2 if USERS_FILES.match(capsys.readouterr().err) else 0), command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors_of(page):
    """GitHub drops a heading's punctuation, and turns each space into a hyphen."""
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_find_their_heading(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text()):
        assert anchor in anchors_of(page.parent / target if target else page), target
