"""The code that all tasks share to take a user's parts."""

import operator
import pickle
import random
import subprocess
import sys

import pytest
import torch
from torch import nn
from torchvision import tv_tensors

from amp_zoo.errors import UserError
from amp_zoo.settings.schema import parse
from amp_zoo.tasks.own_parts.augment import Augmentation, AugmentedSamples, AugmentError
from amp_zoo.tasks.own_parts.building import build, dummy_images, trial_run
from amp_zoo.tasks.own_parts.config import OwnPartsConfig
from amp_zoo.tasks.own_parts.losses import ExtraLosses
from amp_zoo.tasks.own_parts.network import build_network, fp32_set_with
from tests.helpers import assert_identical

V2 = "torchvision.transforms.v2"
MINE = """\
    import torch

    def broken(width):
        return torch.nn.Linear(width, width // 0)

    def power(prediction, target, exponent=1):
        return (prediction - target).abs().pow(exponent).mean()

    def make_power(exponent):
        return lambda prediction, target: power(prediction, target, exponent)

    def fails_on_large(image):
        assert image.shape[-1] < 9, "too large"
        return image
"""


def test_the_config_needs_no_torch():
    code = "import sys, amp_zoo.tasks.own_parts.config; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"network": {"width": 8}}, r"\+task.network._target_=module.name"),
        ({"augment": "mine.flip"}, r"\+task.augment._target_=mine.flip"),
        ({"extra_losses": {"_target_": "mine.Edges"}}, "has a name"),
        ({"extra_losses": {"a": {"loss_weight": 2}}}, r"\+task.extra_losses.a._target_="),
        ({"extra_losses": {"a": {"_target_": "b", "loss_weight": "x"}}}, "a.loss_weight=x"),
    ],
)
def test_a_malformed_section_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        parse(OwnPartsConfig, values, "task")


def test_nested_targets_and_positional_arguments_are_built_with_plain_values():
    layers = [{"_target_": "torch.nn.Linear", "_args_": [2, 3]}, {"_target_": "torch.nn.ReLU"}]
    network = build_network({"_target_": "torch.nn.Sequential", "_args_": layers})
    assert repr(network) == repr(nn.Sequential(nn.Linear(2, 3), nn.ReLU()))
    assert type(build({"_target_": "builtins.dict", "widths": [1]}, "key")["widths"]) is list


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"_target_": "mine.broken", "width": 2}, r"ZeroDivisionError at \S+mine.py:4: "),
        ({"_target_": "mine.broken", "widht": 2}, "TypeError: .* keyword argument 'widht'"),
        ({"_target_": "mine.brokn"}, "mine has no 'brokn'. Did you mean 'broken'"),
        ({"_target_": "yours.build"}, "no module 'yours'. Put it in the working folder"),
        ({"_target_": "torch.zeros", "_args_": [2]}, r"nn.Module, and returned a tensor \(2,\)"),
        (
            {
                "_target_": "torch.nn.Sequential",
                "_args_": [{"_target_": "mine.broken", "width": 2}],
            },
            r"ZeroDivisionError at \S+mine.py:4: ",
        ),
    ],
)
def test_a_failure_to_build_is_one_line_with_its_cause(write_mine, section, message):
    write_mine(MINE)
    with pytest.raises(UserError, match=f"^task.network: .*{message}") as error:
        build_network(section)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [("x = (", r"SyntaxError: .*mine.py, line 1"), ("\nimport absent", r"mine.py:2: .*'absent'")],
)
def test_a_module_that_cannot_be_imported_shows_its_line(write_mine, source, message):
    write_mine(source)
    with pytest.raises(UserError, match=message):
        build_network({"_target_": "mine.build"})


def test_a_trial_run_leaves_no_trace():
    network = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.BatchNorm2d(3).eval())
    network.register_forward_hook(lambda *_: random.random() and None)
    state = {name: x.clone() for name, x in network.state_dict().items()}
    generators = torch.get_rng_state(), random.getstate()
    images = dummy_images(2, 3, 4, 4)
    output = trial_run(network, [images], "key", "", lambda x: x.shape == images.shape)
    assert_identical(dict(network.state_dict()), state)
    assert [layer.training for layer in network] == [True, True, False]
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert_identical(output, network.eval()(images))


def test_a_trial_run_states_the_contract_and_what_came_in_either_mode():
    class Auxiliary(nn.Module):
        def forward(self, x):
            return {"out": x} if self.training else x

    with pytest.raises(UserError) as error:
        trial_run(Auxiliary(), [torch.arange(3.0)], "key", "it gives a tensor.", torch.is_tensor)
    assert str(error.value) == (
        "key: it gives a tensor. Given a tensor (3,), it returned {out: a tensor (3,) from 0 to 2}."
    )
    with pytest.raises(UserError, match=r"Given a tensor \(3,\), it raised RuntimeError: mat1"):
        trial_run(nn.Linear(2, 2), [torch.ones(3)], "key", "it gives a tensor.", torch.is_tensor)


def test_only_the_built_in_patterns_leave_the_fp32_set_and_the_networks_own_join_it():
    network, configured = nn.Identity(), ["model.head", "loss", "model.typo"]
    assert fp32_set_with(network, "model", configured, ["model.head"]) == ("loss", "model.typo")
    network.keep_fp32 = "last"
    assert fp32_set_with(network, "model.net", ["loss"]) == ("loss", "model.net.last")
    network.keep_fp32 = [nn.ReLU()]
    with pytest.raises(UserError, match=r"list of module names, and is \[a ReLU\]"):
        fp32_set_with(network, "model", [])


def test_extra_terms_are_modules_functions_or_what_a_function_builds(write_mine):
    write_mine(MINE)
    sections = {
        "module": {"_target_": "torch.nn.L1Loss", "loss_weight": 0.5},
        "function": {"_target_": "mine.power", "exponent": 2},
        "partial": {"_target_": "mine.power", "_partial_": True, "exponent": 3},
        "built": {"_target_": "mine.make_power", "exponent": 4},
        "off": None,
    }
    losses, inputs = ExtraLosses(sections, ["pixel"]), (torch.full([3], 2.0), torch.zeros(3))
    losses.check(inputs, "(prediction, target)")
    assert losses(*inputs) == {"module": 1, "function": 4, "partial": 8, "built": 16}
    assert losses and losses.fp32_set == ("own_terms",)
    empty = ExtraLosses(None, [])
    assert not empty and empty(*inputs) == {} and empty.fp32_set == ()


def test_extra_terms_are_frozen_and_stay_in_eval_mode():
    losses = ExtraLosses({"norm": {"_target_": "torch.nn.BatchNorm1d", "num_features": 2}}, [])
    nn.Sequential(losses).train()
    assert not losses.norm.training
    assert [x.requires_grad for x in losses.parameters()] == [False, False]


@pytest.mark.parametrize("name", ["pixel", "total", "train"])
def test_a_taken_name_is_refused(name):
    with pytest.raises(UserError, match=f"'{name}' is taken"):
        ExtraLosses({name: {"_target_": "torch.nn.L1Loss"}}, ["pixel"])


def test_a_term_that_is_no_scalar_is_refused():
    losses = ExtraLosses({"each": {"_target_": "torch.nn.L1Loss", "reduction": "none"}}, [])
    with pytest.raises(
        UserError, match=r"losses.each: a term takes \(a, b\).* a tensor \(3,\) from"
    ):
        losses.check([torch.ones(3), torch.ones(3)], "(a, b)")


def all_tensors(*outputs):
    return all(map(torch.is_tensor, outputs))


def test_augmentation_moves_all_inputs_alike_and_can_be_sent_to_a_worker():
    flip = {"_target_": f"{V2}.RandomHorizontalFlip", "p": 1}
    section = {"_target_": f"{V2}.Compose", "transforms": [flip]}
    augmentation = pickle.loads(pickle.dumps(Augmentation(section, "", all_tensors)))
    image, labels = torch.rand(3, 2, 4), torch.arange(8).view(2, 4)
    outputs = augmentation(tv_tensors.Image(image), tv_tensors.Mask(labels))
    assert torch.equal(outputs[0], image.flip(-1)) and torch.equal(outputs[1], labels.flip(-1))
    (alone,) = augmentation(tv_tensors.Image(image))
    assert torch.equal(alone, image.flip(-1))


def test_a_bad_transform_is_refused_at_the_start_and_never_passes_for_a_broken_file(write_mine):
    write_mine(MINE)
    section = {"_target_": "mine.fails_on_large"}
    augmentation = pickle.loads(pickle.dumps(Augmentation(section, "it is fine.", all_tensors)))
    augmentation.check(torch.ones(3, 8, 8))
    with pytest.raises(UserError, match=r"task.augment: it is fine. .*mine.py:13: too large"):
        augmentation.check(torch.ones(3, 9, 9))
    with pytest.raises(AugmentError, match=r"mine.py:13: too large"):
        augmentation(torch.ones(3, 9, 9))
    to_pil = Augmentation({"_target_": f"{V2}.ToPILImage"}, "it gives tensors.", all_tensors)
    with pytest.raises(AugmentError, match=r"it gives tensors. It returned \[a Image\]"):
        to_pil(tv_tensors.Image(torch.ones(3, 2, 2)))


def test_augmented_samples_keep_their_groups_and_reach_a_worker():
    class Grouped(list):
        groups = (0, 1, 0)

    assert AugmentedSamples(Grouped([1, 2, 3]), operator.neg).groups == (0, 1, 0)
    samples = pickle.loads(pickle.dumps(AugmentedSamples([1, 2, 3], operator.neg)))
    assert (len(samples), list(samples), samples.groups) == (3, [-1, -2, -3], None)
