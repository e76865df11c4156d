import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import amp_zoo
from amp_zoo.tasks.domain_adaptation.data.views import IGNORED
from amp_zoo.tasks.domain_adaptation.losses import Terms
from amp_zoo.tasks.domain_adaptation.metrics import class_ious, confusion
from amp_zoo.tasks.domain_adaptation.prototypes import ClassMeans, Prototypes, Rectifier
from amp_zoo.tasks.domain_adaptation.segmentation import Segmentation

CLASSES = 4
PIXELS = list(itertools.product(range(2), range(3), range(5)))


@pytest.fixture
def logits():
    return torch.randn(2, CLASSES, 3, 5, requires_grad=True)


@pytest.fixture
def labels():
    return torch.randint(CLASSES - 1, (2, 3, 5)).where(torch.rand(2, 3, 5) > 0.3, IGNORED)


def pixel_mean(formula, logits, labels):
    """Average formula(probabilities, label, pixel) over the labelled pixels, in plain Python."""
    probabilities = logits.softmax(1).permute(0, 2, 3, 1)
    values = [
        formula(probabilities[x].tolist(), int(labels[x]), x)
        for x in PIXELS
        if labels[x] != IGNORED
    ]
    return pytest.approx(sum(values) / len(values), rel=1e-5)


def test_cross_entropy(logits, labels):
    term, weights = Terms().cross_entropy, torch.tensor([1.0, 2, 5, 3])
    assert term(logits, labels).item() == pixel_mean(
        lambda p, y, _: -math.log(p[y]), logits, labels
    )
    expected = F.cross_entropy(logits, labels, weights, ignore_index=IGNORED)
    torch.testing.assert_close(term(logits, labels, weights), expected)


def test_reverse_cross_entropy(logits, labels):
    def formula(probabilities, label, _):
        return -sum(p * math.log(1 if k == label else 1e-4) for k, p in enumerate(probabilities))

    assert Terms().reverse_cross_entropy(logits, labels).item() == pixel_mean(
        formula, logits, labels
    )


def test_regulariser(logits, labels):
    expected = pixel_mean(lambda p, *_: -sum(map(math.log, p)) / CLASSES, logits, labels)
    assert Terms().regulariser(logits, labels != IGNORED).item() == expected


def test_divergence_takes_logs_and_divides_by_the_classes(logits, labels):
    target = F.pad(
        torch.randn(2, 3, 5, CLASSES - 1).softmax(-1), [0, 1]
    )  # one class has probability 0

    def formula(probabilities, _, pixel):
        pairs = zip(target[pixel].tolist(), probabilities, strict=True)
        return sum(w * math.log(w / p) for w, p in pairs if w) / CLASSES

    actual = Terms().divergence(logits, target.permute(0, 3, 1, 2), labels != IGNORED)
    assert actual.item() == pixel_mean(formula, logits, labels)


def test_least_squares():
    assert [Terms().least_squares(torch.tensor([0.0, 3]), domain) for domain in (0, 1)] == [
        4.5,
        2.5,
    ]


def test_with_no_pixel_to_count_each_term_and_its_gradient_is_zero(logits):
    terms, labels = Terms(), torch.full((2, 3, 5), IGNORED)
    nothing = labels != IGNORED
    values = [
        terms.cross_entropy(logits, labels),
        terms.cross_entropy(logits, labels, torch.ones(CLASSES)),
        terms.reverse_cross_entropy(logits, labels),
        terms.regulariser(logits, nothing),
        terms.divergence(logits, logits.detach().softmax(1), nothing),
    ]
    assert values == [0] * 5
    assert not torch.autograd.grad(sum(values), logits)[0].any()


def known_prototypes(centres):
    prototypes = Prototypes(*centres.shape)
    prototypes.initialise(centres, torch.ones(len(centres)))
    return prototypes


def test_distances_are_euclidean_and_have_a_gradient_at_the_prototype_itself():
    centres, features = torch.randn(CLASSES, 8), torch.randn(2, 8, 3, 5)
    features[0, :, 0, 0] = centres[1]
    distances = known_prototypes(centres)(features.requires_grad_())
    expected = (features[:, None] - centres[None, :, :, None, None]).norm(dim=2)
    torch.testing.assert_close(distances, expected, atol=2e-3, rtol=1e-5)
    assert torch.autograd.grad(distances.sum(), features)[0].isfinite().all()


def test_distances_overflow_fp16_unless_they_are_kept():
    prototypes, features = (
        known_prototypes(torch.full((2, 256), 20.0)),
        torch.full((1, 256, 1, 1), 21.0),
    )
    for kept, is_right in (([], False), (["*"], True)):
        with amp_zoo.autocast(prototypes, keep_fp32=kept):
            assert (prototypes(features.half())[0, 0].item() == 16) == is_right


@pytest.mark.parametrize("threshold", [0.0, 0.6])
def test_rectified_labels_maximise_weight_times_soft_label(threshold):
    soft, distances = torch.randn(2, CLASSES, 3, 5).softmax(1), 3 * torch.rand(2, CLASSES, 3, 5)
    weighted = (-distances / 2).softmax(1) * soft
    best, expected = (weighted / weighted.sum(1, keepdim=True)).max(1)
    actual = Rectifier(2.0, threshold)(soft, distances)
    assert torch.equal(actual, expected.where(best >= threshold, IGNORED))
    assert not torch.equal(actual, soft.argmax(1))
    assert torch.equal(Rectifier(2.0, 0.0)(soft, None), soft.argmax(1))


def test_prototypes_move_image_by_image_and_only_for_classes_that_are_there():
    centres, features = torch.randn(CLASSES, 8), torch.randn(4, 8, 6, 6)
    predicted = torch.randint(2, (4, 6, 6))
    predicted[1] = 0
    predicted[2, 0] = 2  # six pixels are too few; class 3 is absent altogether
    logits = F.one_hot(predicted, CLASSES).permute(0, 3, 1, 2).float()
    expected = centres.clone()
    for image, label in itertools.product(range(4), range(CLASSES)):
        if (members := predicted[image] == label).sum() >= 10:
            expected[label] = 0.9 * expected[label] + 0.1 * features[image][:, members].mean(1)

    prototypes = known_prototypes(centres)
    for micro_batch in (slice(0, 3), slice(3, 4)):
        prototypes.observe(
            *ClassMeans()(Segmentation(features[micro_batch], logits[micro_batch])), 0.9
        )
    assert torch.equal(prototypes.centres, centres)
    prototypes.apply_observed()
    prototypes.apply_observed()  # nothing new was observed
    torch.testing.assert_close(prototypes.centres, expected)
    assert torch.equal(prototypes.centres[2:], centres[2:])
    assert prototypes.drift() == pytest.approx((expected - centres).norm(dim=1).mean().item())


def test_a_class_without_a_prototype_attracts_nothing_until_it_appears():
    prototypes = Prototypes(2, 3)
    prototypes.initialise(torch.tensor([[9.0] * 3, [0.0] * 3]), torch.tensor([1.0, 0.0]))
    features = torch.zeros(1, 3, 1, 1)
    assert prototypes(features).argmin(1).item() == 0
    prototypes.observe(torch.ones(1, 2, 3), torch.tensor([[False, True]]), 0.9)
    prototypes.apply_observed()
    torch.testing.assert_close(prototypes.centres[1], torch.ones(3))
    assert prototypes(features).argmin(1).item() == 1


def test_iou_by_hand():
    target, predicted = torch.tensor([0, 0, 1, 1, IGNORED]), torch.tensor([0, 1, 1, 1, 2])
    ious = class_ious(confusion(predicted, target, 3))
    assert ious.tolist() == pytest.approx([1 / 2, 2 / 3, math.nan], nan_ok=True)
