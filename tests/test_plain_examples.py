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
        self.batches, self.applied, self.largest_norm = [], [], 0

    def before_step(self, run, batches, progress):
        self.batches.append(batches)

    def after_step(self, run, progress, result):
        self.applied.append(result.finite)
        if result.finite:
            self.largest_norm = max(self.largest_norm, *result.gradient_norms.values())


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


def test_amp_step_learns_through_skipped_steps_and_not_without_its_island(capsys):
    plain = example("amp_step")
    assert plain.main() < 0.01
    assert "step 0: skipped" in capsys.readouterr().out
    plain.RmsNorm.forward = lambda self, x: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)
    assert not plain.main() < 0.1


def test_proda_step_gains_on_the_target_and_not_without_its_target_loss(capsys):
    plain = example("proda_step")
    before, after = plain.main()
    assert after > before + 0.1
    assert "step 0: skipped" in capsys.readouterr().out
    plain.ProDA.target_loss = lambda self, *batch: 0 * self.source_loss(*batch)
    assert plain.main()[1] < after - 0.1


def test_prodas_island_finds_the_nearest_prototype_where_half_would_not():
    model, points = example("proda_step").ProDA(), 3 * torch.randn(64, 2)
    model.teacher.body[1].bias.fill_(100)  # |f|² is then beyond fp16
    torch.nn.init.zeros_(model.teacher.head.weight), torch.nn.init.zeros_(model.teacher.head.bias)
    model.prototypes.copy_(model.teacher(points[:3])[0])
    with torch.autocast("cpu", torch.float16):
        features, labels = model.pseudo_label(points)
    assert torch.equal(labels, torch.cdist(features.double(), model.prototypes.double()).argmin(1))
    assert len(labels.unique()) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_amp_step_equals_the_engine_also_across_its_checkpoint(device):
    plain = example("amp_step")
    parts = plain.build(device, TOO_HIGH)

    class Task(amp_zoo.Task):
        def __init__(self):
            super().__init__()
            self.model = copy.deepcopy(parts["model"])

        def train_data(self, stage):
            return torch.utils.data.TensorDataset(*plain.make_batch(64, "cpu"))

        def optimizers(self, stage):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
            return optimizer

        def losses(self, batch, progress):
            return self.model(*batch)

        def after_step(self, progress):
            self.scheduler.step()

    task = Task()
    engine, applied = train_with_the_engine(task, device, accumulate=2, clip_norm=1.0), []
    for step, batches in enumerate(engine.batches):
        pairs = [(x.to(device), y.to(device)) for x, y in batches]
        applied.append(plain.train_step(**parts, micro_batches=pairs))
        if step == 17:
            plain.save(parts, "checkpoint.pt")
            plain.load(parts := plain.build(device), "checkpoint.pt")
    assert applied == engine.applied
    assert engine.largest_norm > 1  # so it was clipped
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
