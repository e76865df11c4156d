import copy
import dataclasses
import pickle
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_zoo
from amp_zoo.precision.tensors import upcast
from tests.helpers import assert_identical

X = torch.linspace(-1, 1, 8).view(2, 4)


def network():
    head = nn.Sequential(OrderedDict(warp=nn.Linear(4, 4), last=nn.Linear(4, 4)))
    return nn.Sequential(OrderedDict(stem=nn.Linear(4, 4), head=head))


def is_untouched(model):
    def layout(model):
        return [(type(module), vars(module).keys()) for module in model.modules()]

    return layout(model) == layout(network())


def test_a_kept_module_runs_in_fp32_between_half_ones():
    model = network()
    names = list(model.state_dict())
    with amp_zoo.autocast(model, keep_fp32=["*.warp"]):
        features = model.stem(X)
        warped = model.head.warp(input=features)
        assert list(model.state_dict()) == names
        assert features.dtype == model(X).dtype == torch.float16
    assert_identical(warped, model.head.warp(features.float()))
    assert is_untouched(model)


def test_nested_kept_modules_restore_autocast():
    model = network()
    with amp_zoo.autocast(model, torch.bfloat16, ["head", "head.warp"]):
        assert model(X).dtype == torch.float32
        assert model.stem(X).dtype == torch.bfloat16


def test_an_error_in_a_kept_module_restores_autocast():
    model = network()
    with amp_zoo.autocast(model, keep_fp32=["head"]):
        with pytest.raises(RuntimeError):
            model.head(torch.ones(3))
        assert model.stem(X).dtype == torch.float16
    assert not torch.is_autocast_enabled("cpu")


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"'head.wrap' matches no module.*'head.warp'"):
        amp_zoo.autocast(network(), keep_fp32=["head.wrap"]).__enter__()


def test_a_module_that_never_runs_is_a_warning():
    model = network()
    with (
        pytest.warns(match="'head' protected nothing"),
        amp_zoo.autocast(model, keep_fp32=["head"]),
    ):
        model.head.warp(X)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_recomputes_with_the_same_fp32_set(reentrant):
    def gradients(forward):
        model.zero_grad()
        with amp_zoo.autocast(model, keep_fp32=["head.warp"]):
            loss = forward(X.clone().requires_grad_()).square().sum()
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    model = network()
    recomputed = gradients(lambda x: checkpoint(model, x, use_reentrant=reentrant))
    with torch.autocast("cpu", torch.float16):
        assert model.head.warp(X).dtype == torch.float16  # outside backward, the set is idle
    assert_identical(recomputed, gradients(model))
    assert is_untouched(model)


def test_a_copy_made_inside_the_block_is_ordinary_after_it():
    model = network()
    with amp_zoo.autocast(model, keep_fp32=["head"]):
        model(X)
        teacher = copy.deepcopy(model)
    with torch.autocast("cpu", torch.float16):
        assert teacher(X).dtype == torch.float16
    assert is_untouched(teacher)


def test_a_copy_is_kept_inside_the_block_and_a_pickle_is_of_the_plain_model():
    model = network()
    with amp_zoo.autocast(model, keep_fp32=["head"]):
        assert model(X).dtype == copy.deepcopy(model)(X).dtype == torch.float32
        content = pickle.dumps(model)
    assert b"amp_zoo" not in content
    assert is_untouched(pickle.loads(content))


def test_a_kept_modules_own_hooks_run_in_fp32_too():
    model = nn.Sequential(nn.Linear(4, 4), nn.utils.spectral_norm(nn.Linear(4, 4))).eval()
    with amp_zoo.autocast(model, keep_fp32=["1"]):
        features, output = model[0](X), model(X)
    assert_identical(output, model[1](features.float()))


def test_a_class_that_registers_its_subclasses_never_meets_ours():
    registry = {}

    class Registered(nn.Linear):
        def __init_subclass__(cls, name):
            registry[name] = cls

    class Head(Registered, name="head"):
        pass

    model = Head(4, 4)
    with amp_zoo.autocast(model, keep_fp32=[""]):
        assert model(X).dtype == copy.copy(model)(X).dtype == torch.float32
    assert registry == {"head": Head}


def test_modules_whose_class_torch_edits_stay_kept_through_the_edit():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.ModuleList([normed, torch.fx.symbolic_trace(network())])
    with amp_zoo.autocast(model, keep_fp32=["0", "1"]):
        assert {module(X).dtype for module in model} == {torch.float32}
        nn.utils.parametrize.remove_parametrizations(normed, "weight")
        model[1].recompile()
        assert {module(X).dtype for module in model} == {torch.float32}
    assert type(normed) is nn.Linear
    assert type(model[1]).__bases__ == (torch.fx.GraphModule,)


def test_a_lazy_module_stays_kept_once_it_has_its_weights():
    model = nn.Sequential(nn.LazyLinear(4))
    with amp_zoo.autocast(model, keep_fp32=["0"]):
        assert model(X).dtype == model(X).dtype == torch.float32
    assert type(model[0]) is nn.Linear


def test_a_replica_as_data_parallel_makes_them_uses_its_own_weights():
    model = network()
    with amp_zoo.autocast(model, keep_fp32=["stem"]):
        replica = model.stem._replicate_for_data_parallel()
        replica.weight, replica.bias = torch.eye(4), None
        assert_identical(replica(X), X)


def test_emulation_covers_a_backward_outside_the_block():
    model = nn.Linear(1, 1, bias=False)
    with amp_zoo.autocast(model):
        loss = model(torch.ones(1)).sum()
    assert loss.dtype == torch.float32  # CUDA's rule; stock CPU autocast leaves a sum in half
    (loss * 1e-9).backward()
    assert model.weight.grad.item() == 0  # which is why fp16 needs a loss scale


def test_upcast_reaches_into_containers_and_changes_none():
    @dataclasses.dataclass(frozen=True)
    class Box:
        value: torch.Tensor

    half, untouched = X.half(), [X.double(), X.long(), "text"]
    nested = {"box": Box(half), "point": namedtuple("Point", "x")(half), "rest": untouched}
    result = upcast(nested)
    assert result["box"].value.dtype == result["point"].x.dtype == torch.float32
    assert result["rest"] is untouched
    assert nested["box"].value is half
