"""Lightning and Accelerate, as their guides write them, tuned as our loop is."""

import contextlib
import itertools
import logging
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import accelerate
import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision

from benchmarks.contenders import UsersModel, not_fused
from benchmarks.workloads import Workload


class Accelerate(UsersModel):
    def __init__(self, stack: contextlib.ExitStack, workload: Workload, amp: bool) -> None:
        super().__init__(workload, amp, tuned=True)
        scale = workload.config.precision.initial_scale
        self.accelerator = accelerate.Accelerator(
            cpu=self.device.type == "cpu",
            mixed_precision="fp16" if amp else "no",
            kwargs_handlers=[accelerate.GradScalerKwargs(init_scale=scale)],
            log_with="tensorboard",
            project_dir=stack.enter_context(tempfile.TemporaryDirectory()),
        )
        self.accelerator.init_trackers("benchmark")
        stack.callback(self.accelerator.end_training)
        self.task, self.optimizer, self.scheduler = self.accelerator.prepare(
            self.task, self.optimizer, self.schedule()
        )
        self.parameters = [x for group in self.optimizer.param_groups for x in group["params"]]

    def step(self, number: int) -> None:
        batch = self.on_device(self.workload.batch(number).values)
        with self.accelerator.autocast():
            losses: Any = self.task.losses(batch, self.workload.progress(number))
        self.accelerator.backward(sum(losses.values()))
        if self.clip_norm:
            self.accelerator.clip_grad_norm_(self.parameters, self.clip_norm)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        if number % self.workload.config.trainer.log_every == 0:
            self.accelerator.log({name: x.item() for name, x in losses.items()}, step=number)


class _Module(lightning.LightningModule):
    def __init__(self, user: UsersModel, between_steps: Callable[[], None]) -> None:
        super().__init__()
        self.user, self.task, self.between_steps = user, user.task, between_steps

    @torch.no_grad()
    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self.task.after_transfer(batch)

    def training_step(self, batch: Any, number: int) -> Any:
        losses: Any = self.task.losses(batch, self.user.workload.progress(number))
        self.log_dict(losses)
        return sum(losses.values())

    def configure_optimizers(self) -> Any:
        schedule = {"scheduler": self.user.schedule(), "interval": "step"}
        return {"optimizer": self.user.optimizer, "lr_scheduler": schedule}

    def on_train_batch_start(self, batch: Any, number: int) -> None:
        self.between_steps()


def fit_lightning(
    workload: Workload, amp: bool, steps: int, between_steps: Callable[[], None]
) -> None:
    """Lightning owns its loop, so it hands over before, between and after its steps."""
    user, options = UsersModel(workload, amp, tuned=True), workload.config.trainer
    plugins: list[Any] = []
    if amp:
        scaler = torch.amp.GradScaler(user.device.type, workload.config.precision.initial_scale)
        plugins.append(MixedPrecision("16-mixed", user.device.type, scaler))
    if amp and user.clip_norm:  # Lightning then refuses a fused optimiser
        user.optimizer = not_fused(user.optimizer)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            accelerator=user.device.type,
            devices=1,
            plugins=plugins,
            max_steps=steps,
            gradient_clip_val=user.clip_norm,
            logger=TensorBoardLogger(folder),
            log_every_n_steps=options.log_every,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        batches = (workload.batch(number).values for number in itertools.count())
        trainer.fit(_Module(user, between_steps), batches)
        between_steps()
