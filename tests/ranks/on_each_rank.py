"""What `test_ranks.py` starts under torchrun. Each rank saves what it saw, in rank<N>.pt."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import amp_zoo
from amp_zoo.cli.main import main
from amp_zoo.distributed import ranks, replicas
from amp_zoo.errors import UserError
from amp_zoo.networks.imagenet import freeze_statistics
from amp_zoo.trainer import modes
from tests.engine.toys import Adversarial, Classifier, NoisyImages, fit, nan_gradient

BRIEF = ("device=cpu", "trainer.batch_size=1", "data.val_samples=3", "precision.initial_scale=64")
FLOW = (
    *(*BRIEF, "data.crop=[32,32]", "trainer.checkpoint_every=4", "trainer.log_every=1"),
    *("trainer.epochs=0.09375", "trainer.patience=4", "trainer.eval_every=14"),  # 48 steps
    *("trainer.ema=0.9", "trainer.freeze=[model.pyramid.0]"),
    "trainer.activation_checkpointing=[model.decoder]",
)
TASKS = {
    "optic_flow": ("trainer.steps=2",),
    "perceptual": (
        *("trainer.steps=2", "task.freeze_statistics_from=0", "data.max_side=64"),
        *("task.model.weights=random", "task.loss.weights=random", "task.loss.layers=[relu1_2]"),
    ),
    "mask_rcnn": ("trainer.steps=2", "task.model.backbone_weights=random"),
    "keypoint_rcnn": ("trainer.steps=2", "task.model.backbone_weights=random"),
    "domain_adaptation": (
        *("trainer.steps=6", "task.model.weights=random", "data.size=[48,48]", "data.crop=[48,48]"),
        *("task.stages=[warmup,soft_labels,prototypes,stage1,distil1]",),
        *(f"task.{stage}.statistics=frozen" for stage in ("warmup", "stage1", "distil")),
        "task.warmup.adversarial_start=0",
    ),
}


class FrozenStatistics:
    """Also keeps the gradients of each step, and an unused parameter."""

    def __init__(self, *args):
        super().__init__(*args)
        self.unused, self.gradients = torch.nn.Parameter(torch.ones(1)), []

    def train(self, mode=True):
        super().train(mode)
        freeze_statistics(self)
        return self

    def after_step(self, progress):
        super().after_step(progress)
        named = self.named_parameters()
        self.gradients.append({k: x.grad.clone() for k, x in named if x.grad is not None})


class Whole(FrozenStatistics, Classifier):
    pass


class InParts(FrozenStatistics, Adversarial):
    pass


class BrokenSample(NoisyImages):
    def __init__(self, only_index=None):
        self.only_index = only_index

    def __getitem__(self, index):
        if ranks.rank() == 1 and self.only_index in (None, index):
            raise UserError("Cannot read x.jpg.")
        return super().__getitem__(index)


class StopOnSecondRank(amp_zoo.Callback):
    def after_step(self, run, progress, result):
        if not run.is_main and run.steps == 4:
            run.stop("enough")


class WithControls(InParts):
    def measure(self, batch, outputs):
        return {"error": outputs.mean(), "constant": 1.0}

    def losses(self, batch, progress):
        self.log("rank", ranks.rank())
        if ranks.rank() == 1:
            self.log("second_only", torch.tensor(7))
        return super().losses(batch, progress)


CONTROLS = {
    "precision": "fp32",
    "device": "cpu",
    "batch_size": 2,
    "log_every": 1,
    "eval_every": 1,
    "epochs": 3.6,
    "ema": 0.8,
    "freeze": ["body.0"],
    "activation_checkpointing": ["body"],
}


def with_controls(folder, resume=False, **options):
    task = WithControls()
    task.primary_metric = "constant"
    summary = amp_zoo.Trainer(task, folder, patience=3, **CONTROLS, **options).fit(resume)
    return {"summary": summary, "state": task.state_dict()}


def reaches_a_ddp_hook(task):
    """DDP's hook marks its parameter as used, which is the only in-place fill of this backward."""
    loss = sum(parameter.sum() for parameter in task.parameters() if parameter.requires_grad)
    one = torch.ones(())
    with torch.profiler.profile() as profile:
        loss.backward(one)
    return any(event.name == "aten::fill_" for event in profile.events())


def toys(seen):
    reductions, built, build = [], [], replicas.DistributedDataParallel

    def counted(state, bucket):
        reductions.append(bucket.index())
        return allreduce_hook(state, bucket)

    def build_counted(*args, **kwargs):
        averager = build(*args, **kwargs)
        averager.register_comm_hook(None, counted)
        built.append(averager)  # as if the garbage collector had not run yet
        return averager

    replicas.DistributedDataParallel = build_counted
    for task in (Whole(), InParts()):
        name = type(task).__name__
        reductions.clear()
        summary = fit(task, name, precision="fp32", steps=3, accumulate=2)
        seen[name] = {
            "gradients": task.gradients,
            "summary": summary,
            "reductions": len(reductions),
            "hooks_left": reaches_a_ddp_hook(task),
        }
    replicas.DistributedDataParallel = build

    spoilers = {2: nan_gradient, 4: lambda loss: loss + torch.inf}
    task = Adversarial(spoilers if ranks.rank() == 1 else {})
    task.head.bias.data += ranks.rank()  # the first rank's starting weights must win
    options = {"precision": {"name": "amp", "initial_scale": 64, "repair": True}, "shadow_every": 3}
    seen["poisoned"] = {"summary": fit(task, "poisoned", **options), "state": task.state_dict()}

    task = Classifier()
    task.train_data = lambda stage: BrokenSample()
    seen["broken"] = fit(task, "broken")

    task = Classifier()
    task.train_data = lambda stage: BrokenSample(only_index=3)
    seen["skipping"] = fit(task, "skipping", skip_broken_files=True)
    seen["stopped"] = fit(Classifier(), "stopped_early", callbacks=[StopOnSecondRank()])
    seen["controls"] = with_controls("controls")
    with_controls("controls_resumed", callbacks=[StopOnSecondRank()])
    seen["controls_resumed"] = with_controls("controls_resumed", resume=True)


def tasks(seen):
    summarize = modes.summarize

    def remember(task, policy, config, *rest):
        seen[config.task["name"]] = summarize(task, policy, config, *rest)
        return seen[config.task["name"]]

    modes.summarize = remember
    for name, overrides in TASKS.items():
        assert main([f"task={name}", *BRIEF, *overrides]) == 0


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {}
    assert main([*FLOW, "output_dir=unbroken"]) == 0
    if Path("stopped").exists():
        assert main(["resume=stopped"]) == 0
    toys(results)
    tasks(results)
    torch.save(results, f"rank{os.environ['RANK']}.pt")
    dist.destroy_process_group()
