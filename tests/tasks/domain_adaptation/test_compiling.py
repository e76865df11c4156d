"""Each part of a ProDA step is one graph, and the host waits neither in steps nor between them."""

import copy
import functools

import pytest
import torch

from amp_zoo.engine.inference import Inference
from amp_zoo.engine.support import replay
from amp_zoo.engine.task_types import Progress
from amp_zoo.precision.policy import Policy
from amp_zoo.precision.torch_private import compilation_count
from tests.helpers import build_task, run
from tests.tasks.steps import build_step, compiled, flat_gradient

SMALL = ["task=domain_adaptation", "data.size=[48,64]", "data.crop=[48,48]", "data.val_samples=2"]
EVERY_TERM = ["task.warmup.adversarial_start=0", "task.stage1.strong_label_weight=1"]
PARTS = {"warmup": 3, "stage1": 4, "distil1": 3}


def prepared_task():
    task = build_task(*SMALL, *EVERY_TERM, "task.distil.threshold=0.2", "data.match_tones=0.5")
    task.prototypes.initialise(torch.randn_like(task.prototypes.centres), torch.ones(6))
    return task


def random_batch(task, stage):
    return task.collate([task.train_data(stage)[index] for index in range(2)])


@pytest.mark.standin
def test_a_compiled_step_of_stage1_has_one_wait_and_one_graph_call_for_each_part():
    from counting import counted

    task = prepared_task()
    step = build_step(task, "stage1", "amp", "cuda")
    with step.policy.applied_to(task, task.keep_fp32), compiled(step):
        step([random_batch(task, "stage1")], Progress(0, "stage1", 0, 9))
        graphs = compilation_count()
        with counted() as counts:
            result = step([random_batch(task, "stage1")], Progress(1, "stage1", 1, 9))
        assert compilation_count() == graphs
    assert result.finite and len(result.losses) == 6
    assert (counts.waits, counts.graph_calls) == ({"copy to host": 1}, PARTS["stage1"])
    assert task.label_counts[1] > 0


@pytest.mark.standin
def test_a_whole_run_compiles_few_graphs_and_none_inside_a_stage(monkeypatch):
    # Dynamo alone decides what is compiled again, and the quickest backend shows that too.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    graphs = compilation_count()
    summary = run(
        *(*SMALL, "device=cuda", "trainer.compile=true", "precision.initial_scale=16"),
        *("trainer.steps=15", "trainer.batch_size=2", "trainer.workers=0", "trainer.eval_every=4"),
        *("task.model.weights=random", "task.model.restart_weights=random"),
    )
    assert len(summary["compiled"]) == 8
    assert (summary["recompilations"], summary["skipped_steps"]) == (0, 0)
    # `source_loss` has one graph for each of warm-up, stage 1 and the restarted student, and
    # `distillation_targets` a second one for when the labeller is that student too.
    assert compilation_count() - graphs == 8 + 2 + 1


@pytest.mark.standin
def test_the_passes_between_stages_and_scoring_do_not_wait_for_each_image():
    from counting import counted

    task, policy = prepared_task().cuda(), Policy("amp", torch.device("cuda"))
    infer, waits = Inference(task, policy, lambda: None), {}
    with policy.applied_to(task, task.keep_fp32):
        for stage in ("batch_norm", "soft_labels", "prototypes"):
            with counted() as counts:
                task.begin_stage(stage, infer)
            waits[stage] = counts.waits.total()
        batch = task.after_transfer(policy.to_device(task.collate([task.validation_data()[0]])))
        with counted() as counts, torch.no_grad():
            matrices = task.measure(batch, task(batch))
    assert waits == {"batch_norm": 0, "soft_labels": 0, "prototypes": 1}
    assert not counts.waits
    assert [int(x.sum()) for x in matrices.values()] == [48 * 64] * 3


@pytest.mark.learning
@pytest.mark.parametrize("stage", PARTS)
def test_inductors_gradients_are_the_uncompiled_ones(stage):
    task = prepared_task()
    plain = build_step(copy.deepcopy(task), stage, "fp32", "cpu")
    step = build_step(task, stage, "fp32", "cpu")
    batch, progress = random_batch(task, stage), Progress(0, stage, 0, 9)
    expected = replay.backward(plain, [batch], progress)
    graphs = compilation_count()
    with compiled(step):
        losses = replay.backward(step, [batch], progress)
        assert compilation_count() - graphs == PARTS[stage]
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(
        dict(task.named_buffers()), dict(plain.task.named_buffers()), rtol=1e-3, atol=1e-4
    )
    for name in ["student", "discriminator"] if stage == "warmup" else ["student"]:
        gradient, truth = (flat_gradient(x.task.get_submodule(name)) for x in (step, plain))
        assert (gradient - truth).norm() < 0.01 * truth.norm()
