"""The two examples in plain torch must do what the engine does, through an overflow too."""

import ast
import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import amp_zoo
from tests.helpers import DEVICES, read_checkpoint

EXAMPLES = Path(__file__).parent.parent / "examples"
TOO_HIGH = 2.0**22  # the first steps overflow


def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


class Recorder(amp_zoo.Callback):
    """Keeps each step's micro-batches, and whether the engine applied it."""

    def __init__(self):
        self.batches, self.applied = [], []

    def before_step(self, run, batches, progress):
        self.batches.append(batches)

    def after_step(self, run, progress, result):
        self.applied.append(result.finite)


def train_with_the_engine(task, device, **options):
    recorder = Recorder()
    # The examples use stock autocast, so on a CPU the engine does too.
    precision = {"name": "amp", "backend": "native", "initial_scale": TOO_HIGH}
    trainer = amp_zoo.Trainer(
        task, "run", precision=precision, device=device, steps=25, callbacks=[recorder], **options
    )
    trainer.fit(raise_on_failure=True)
    assert 3 <= recorder.applied.count(False) <= 15
    return recorder


@pytest.mark.parametrize("name", ["amp_step", "proda_step"])
def test_an_example_imports_torch_and_no_amp_zoo(name):
    nodes = list(ast.walk(ast.parse((EXAMPLES / f"{name}.py").read_text())))
    imported = {x.name for node in nodes if isinstance(node, ast.Import) for x in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {x.split(".")[0] for x in imported} <= {"torch", "copy", "pathlib", "tempfile"}


def test_each_example_learns_and_shows_skipped_steps(capsys):
    assert example("amp_step").main() < 0.05  # predicting 0 is off by 0.66
    assert "step 0: skipped" in capsys.readouterr().out
    assert example("proda_step").main() > 0.9
    assert "step 0: skipped" in capsys.readouterr().out


@pytest.mark.parametrize("device", DEVICES)
def test_amp_step_equals_the_engine_also_across_its_checkpoint(device):
    plain = example("amp_step")
    parts = plain.build(device, TOO_HIGH)

    class Task(amp_zoo.Task):
        def __init__(self):
            super().__init__()
            self.model = copy.deepcopy(parts["model"])

        def train_data(self, stage):
            return torch.linspace(-30, 30, 64)[:, None]  # steep enough to be clipped

        def optimizers(self, stage):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
            return optimizer

        def losses(self, x, progress):
            return self.model(x, x.sin())

        def after_step(self, progress):
            self.scheduler.step()

    task = Task()
    engine, applied = train_with_the_engine(task, device, accumulate=2, clip_norm=1.0), []
    for step, batches in enumerate(engine.batches):
        pairs = [(x.to(device), x.to(device).sin()) for x in batches]
        applied.append(plain.train_step(**parts, micro_batches=pairs))
        if step == 17:
            plain.save(parts, "checkpoint.pt")
            plain.load(parts := plain.build(device), "checkpoint.pt")
    assert applied == engine.applied
    torch.testing.assert_close(parts["model"].state_dict(), task.model.state_dict())
    assert parts["scaler"].state_dict() == read_checkpoint("run")["scaler"]
    assert parts["scheduler"].last_epoch == task.scheduler.last_epoch == sum(applied)


@pytest.mark.parametrize("device", DEVICES)
def test_proda_step_equals_the_engine(device):
    plain = example("proda_step")
    model = plain.ProDA().to(device)
    source, labels = plain.make_points(64, 0.0, "cpu")
    samples = torch.utils.data.TensorDataset(source, labels, plain.make_points(64, 0.5, "cpu")[0])

    def optimizer_for(model):
        return torch.optim.SGD(model.student.parameters(), lr=0.05, momentum=0.9)

    class Task(amp_zoo.Task):
        def __init__(self):
            super().__init__()
            self.model = copy.deepcopy(model)

        def train_data(self, stage):
            return samples

        def optimizers(self, stage):
            return optimizer_for(self.model)

        def losses(self, batch, progress):
            self.model.teacher.eval()
            yield amp_zoo.Part({"source": self.model.source_loss(*batch[:2])})
            self.seen = self.model.pseudo_label(batch[2])
            yield amp_zoo.Part({"target": self.model.target_loss(batch[2], self.seen[1])})

        def after_step(self, progress):
            self.model.update_averages(*self.seen)

    task, optimizer = Task(), optimizer_for(model)
    engine, scaler = train_with_the_engine(task, device), torch.amp.GradScaler(device, TOO_HIGH)
    applied = [
        plain.train_step(model, optimizer, scaler, *(x.to(device) for x in batch))
        for (batch,) in engine.batches
    ]
    assert applied == engine.applied
    torch.testing.assert_close(model.state_dict(), task.model.state_dict())
    assert model.student.body[1].num_batches_tracked == 2 * sum(applied)
    assert model.prototypes.dtype == torch.float32
    assert model.prototypes.abs().sum() > 0
