"""`amp_zoo.autocast` around a model that the user has compiled."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_zoo
from tests.helpers import DEVICES, assert_identical

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture
def model(device, fresh_compiler_setting):
    yield nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
    torch.compiler.reset()


@pytest.fixture
def x(device):
    return torch.randn(3, 4, device=device, requires_grad=True)


def gradients(model, forward, x):
    model.zero_grad()
    with amp_zoo.autocast(model, keep_fp32=["1"]):
        output = forward(x)
    output.backward(torch.full_like(output, 1 / 3))
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.filterwarnings("error:keep_fp32")
def test_a_set_holds_in_a_model_that_ran_compiled_before_and_ends_with_its_block(model, x):
    graphs = []
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph.forward
    )
    for keep in ([], ["1"], [], ["1"], ["1"]):
        with amp_zoo.autocast(model, keep_fp32=keep):
            assert compiled(x).dtype == (torch.float32 if keep else torch.float16)
    with torch.autocast(x.device.type, torch.float16):
        assert compiled(x).dtype == torch.float16
    assert len(graphs) == 2  # whole, and one for each set


def test_the_backward_pass_of_a_compiled_set_is_in_fp32_too(model, x):
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        gradients(model, compiled, x)[2:], gradients(model, model, x)[2:], rtol=1e-6, atol=1e-7
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_block_is_recomputed_with_the_same_set(model, x, reentrant):
    # Not backend="eager": when recomputing stops early, its graph never leaves an autocast block.
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    recomputed = gradients(model, lambda x: checkpoint(compiled, x, use_reentrant=reentrant), x)
    with torch.autocast(x.device.type, torch.float16):
        assert compiled(x).dtype == torch.float16  # outside backward, the set is idle
    assert_identical(recomputed, gradients(model, model, x))


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return super().forward(y if y.sum() > 0 else -y)  # a graph break


@pytest.mark.filterwarnings("error:keep_fp32")
@pytest.mark.parametrize("kind", [nn.Linear, Branching])
@pytest.mark.parametrize("how", ["wrapped", "in place", "from outside"])
def test_a_set_holds_however_its_module_was_compiled(model, x, kind, how):
    kept = model[1] = kind(4, 4).to(x.device)
    forward = model
    if how == "wrapped":
        model[1] = torch.compile(kept, backend="eager")
    elif how == "in place":
        kept.compile(backend="eager")
    else:
        forward = torch.compile(model, backend="eager")
    for keep in ([], ["1._orig_mod" if how == "wrapped" else "1"], []):
        with amp_zoo.autocast(model, keep_fp32=keep):
            assert forward(x).dtype == (torch.float32 if keep else torch.float16)


def test_checkpointing_inside_the_graph_keeps_it_whole(model, x):
    compiled = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(gradients(model, compiled, x), gradients(model, model, x))


def test_a_parametrized_module_is_kept_in_compiled_code(model, x):
    nn.utils.parametrizations.weight_norm(model[1])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for keep in ([], ["1"], []):
        with amp_zoo.autocast(model, keep_fp32=keep):
            assert compiled(x).dtype == (torch.float32 if keep else torch.float16)
