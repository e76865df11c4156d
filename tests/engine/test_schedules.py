import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from amp_zoo.engine.batches import Batches
from amp_zoo.engine.stages import plan_stages
from amp_zoo.engine.support.optim import schedule_factor
from amp_zoo.engine.task_types import Progress
from amp_zoo.settings.optimizer import ScheduleConfig

PLAIN = {"warmup_steps": 0, "decay_from": 0, "final_factor": 0, "milestones": []}


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"name": "constant", "warmup_steps": 5}, lambda o: lr_scheduler.LinearLR(o, 1e-3, 1, 5)),
        (
            {"name": "cosine", "final_factor": 0.1},
            lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.1),
        ),
        ({"name": "poly"}, lambda o: lr_scheduler.PolynomialLR(o, 20, 0.9)),
        (
            {"name": "steps", "milestones": [0.5, 0.75]},
            lambda o: lr_scheduler.MultiStepLR(o, [10, 15]),
        ),
        (
            {"name": "exponential", "decay_from": 0.5, "final_factor": 0.5**10},
            lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.5 ** max(0, step - 10)),
        ),
    ],
)
def test_schedules_equal_torchs(settings, reference):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, config = reference(optimizer), ScheduleConfig(**PLAIN | settings)
    for step in range(20):
        factor = schedule_factor(config, Progress(step, "train", step, 20))
        assert factor == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@given(st.lists(st.floats(0.001, 100), min_size=1, max_size=6), st.integers(6, 1000))
def test_stages_cover_all_steps_in_order_and_none_is_empty(shares, steps):
    plan = plan_stages(dict(enumerate(shares)), steps)
    assert [step for stage in plan.values() for step in stage] == list(range(steps))
    for share, stage in zip(shares, plan.values(), strict=True):
        assert len(stage) >= 1
        assert abs(len(stage) - steps * share / sum(shares)) <= len(shares)


@given(st.integers(1, 20), st.integers(1, 7))
def test_each_epoch_holds_each_sample_once_whatever_the_batch_size(count, size):
    def stream(size):
        batches = Batches(range(count), list, size, key=(0,), shuffle=True)
        return [x for number in range(2 * count) for x in batches[number].values][: 2 * count]

    assert stream(size) == stream(1)
    assert sorted(stream(size)[:count]) == sorted(stream(size)[count:]) == list(range(count))


def test_samples_are_computed_on_one_thread_as_in_a_worker():
    class ThreadCount:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return torch.get_num_threads()

    before = torch.get_num_threads()
    assert Batches(ThreadCount(), list, 1, key=(0,), shuffle=False)[0].values == [1]
    assert torch.get_num_threads() == before


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40), st.integers(1, 5))
def test_grouped_epochs_hold_each_sample_once_and_mix_only_leftovers(groups, size):
    class Grouped(list):
        pass

    count, samples = len(groups), Grouped(range(len(groups)))
    samples.groups = groups
    loader = Batches(samples, list, size, key=(0,), shuffle=True)
    batches = [loader[number].values for number in range(-(-3 * count // size))]
    stream = [index for batch in batches for index in batch]
    for epoch in range(3):
        assert sorted(stream[epoch * count : (epoch + 1) * count]) == list(range(count))
    mixed = sum(len({groups[index] for index in batch}) > 1 for batch in batches)
    assert mixed <= 3 * 3  # an epoch ends with one run of leftovers for each group


def test_a_stage_without_a_share_takes_no_step():
    plan = plan_stages({"a": 0, "b": 1, "c": 0, "d": 2, "e": 0}, 6)
    assert [(x.start, x.stop) for x in plan.values()] == [(0, 0), (0, 2), (2, 2), (2, 6), (6, 6)]
