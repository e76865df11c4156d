import copy

import pytest
import torch
import torch.nn.functional as F

import amp_zoo
from tests.engine.toys import Adversarial, Classifier, fit
from tests.helpers import assert_identical, read_board, read_checkpoint


@pytest.mark.parametrize("precision", ["amp", "amp_bf16", "fp32", "half"])
def test_shadow_steps_change_nothing(precision):
    options = {"precision": {"name": precision, "initial_scale": 2.0**17}, "accumulate": 2}
    plain = fit(Adversarial(), "plain", **options)
    shadowed = fit(Adversarial(), "shadowed", shadow_every=1, **options)
    for key in ("weights_sha256", "batches_sha256", "skipped_steps", "activation_bytes"):
        assert shadowed[key] == plain[key]
    assert_identical(read_checkpoint("shadowed")["scaler"], read_checkpoint("plain")["scaler"])
    has_shadows = "shadow/gradient_cosine" in read_board("shadowed").Tags()["scalars"]
    assert has_shadows == precision.startswith("amp")


class OneBatch(Classifier):
    def __init__(self):
        super().__init__()
        self.body[4].p = 0.0
        self.sample = {"x": 30 + torch.randn(1, 6, 6), "y": 1}

    def train_data(self, stage):
        return [self.sample]


def test_they_log_what_two_passes_by_hand_give():
    task, terms, gradients = OneBatch(), [], []
    batch = task.collate([task.sample] * 4)
    for half in (False, True):
        model = copy.deepcopy(task)
        with amp_zoo.autocast(model, torch.bfloat16, ["head"]) if half else torch.enable_grad():
            terms.append(model.losses(batch, None))
        sum(terms[-1].values()).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    fit(task, precision="amp_bf16", shadow_every=1, steps=1)
    board = read_board("run")
    cosine = F.cosine_similarity(*gradients, dim=0).item()
    assert board.Scalars("shadow/gradient_cosine")[0].value == pytest.approx(cosine, abs=1e-5)
    assert cosine < 0.9999
    for name, wanted in terms[0].items():
        error = (terms[1][name] / wanted - 1).abs().item()
        assert board.Scalars(f"shadow/loss_error/{name}")[0].value == pytest.approx(error, rel=1e-3)


class Sampler(Classifier):
    """Draws among the scores above their median, as an R-CNN among its proposals."""

    keep_fp32 = ()

    def losses(self, batch, progress):
        scores = self.body(batch["x"]).flatten() + 8
        above = scores[scores > 8.01]
        return {"picked": (above[torch.randperm(len(above))[:3]] - 8).square().sum()}


def test_a_near_tie_does_not_look_like_damage():
    fit(Sampler(), precision="amp_bf16", shadow_every=2)
    points = read_board("run").Scalars("shadow/gradient_cosine")
    assert [x.step for x in points] == [2, 4, 6, 8]
    assert min(x.value for x in points) > 0.99
