"""Saving, copying and exporting a model while an fp32 set holds. The truth is the plain model."""

import copy
import io
import itertools
import pickle
import threading
from typing import Final

import pytest
import torch
from torch import nn

import amp_zoo
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.* is deprecated")

X = torch.linspace(-1, 1, 24).view(2, 3, 4)


class Annotated(nn.Module):
    """Needs its class's annotations and properties to be scripted."""

    __jit_ignored_attributes__ = __jit_unused_properties__ = ("summary",)
    squares: Final[bool]
    shift: float | None

    def __init__(self):
        super().__init__()
        self.squares, self.shift = True, None

    @property
    def summary(self):
        raise RuntimeError("TorchScript must not read this")

    def forward(self, x):
        shift = self.shift
        if shift is not None:
            x = x + shift
        if self.squares:
            return x * x
        else:  # noqa: RET505, as TorchScript skips only a branch that a constant rules out
            return self.does_not_exist(x)


class Inheriting(Annotated):
    """Has no annotations of its own."""

    __jit_ignored_attributes__ = ()
    summary = None


class Recurrent(nn.Module):
    """Its layers have overloaded `forward` methods."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"lstm": nn.LSTM(4, 4), "gru": nn.GRU(4, 4)})

    def forward(self, x):
        return self.layers["gru"](self.layers["lstm"](x)[0])[0]


class OwnState(nn.Linear):
    def __getstate__(self):
        return ("version 2", self.state_dict())

    def __setstate__(self, state):
        self.__init__(4, 4)
        self.load_state_dict(state[1])


class OwnReduce(nn.Linear):
    def __reduce__(self):
        return type(self), (4, 4), self.__dict__


class OwnCopy(nn.Linear):
    def __deepcopy__(self, memo):
        twin = type(self)(4, 4)
        twin.load_state_dict(self.state_dict())
        return twin


LAYERS = {
    "built in": lambda: nn.Sequential(nn.Conv1d(3, 3, 1, bias=False), nn.BatchNorm1d(3)),
    "annotated": Annotated,
    "inheriting": Inheriting,
    "recurrent": Recurrent,
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "graph": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4))),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "own state": lambda: OwnState(4, 4),
    "own reduce": lambda: OwnReduce(4, 4),
    "own copy": lambda: OwnCopy(4, 4),
}


def reloaded(value, save, load):
    file = io.BytesIO()
    save(value, file)
    assert b"amp_zoo.precision" not in file.getvalue()
    file.seek(0)
    return load(file)


def exported(model, strict):
    program = torch.export.export(model, (X,), strict=strict)
    return reloaded(program, torch.export.save, torch.export.load).module()


WAYS = {
    "script": lambda m: reloaded(torch.jit.script(m), torch.jit.save, torch.jit.load),
    "trace": lambda m: reloaded(torch.jit.trace(m, X), torch.jit.save, torch.jit.load),
    "fx": torch.fx.symbolic_trace,
    "export": lambda m: exported(m, strict=False),
    "strict export": lambda m: exported(m, strict=True),
    "save": lambda m: reloaded(m, torch.save, lambda x: torch.load(x, weights_only=False)),
    "pickle": lambda m: reloaded(m, pickle.dump, pickle.load),
    "deepcopy": copy.deepcopy,
}
# These fail for the plain model too.
BEYOND_TORCH = {("parametrized", way) for way in ("script", "save", "pickle")}
BEYOND_TORCH |= {("annotated", "trace")}


def network(layer):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), LAYERS[layer]()).eval()


def ops(model):
    """Return the ops of a model that is a graph."""
    if isinstance(model, torch.jit.ScriptModule):
        return [node.kind() for node in model.inlined_graph.nodes()]
    return [(x.op, x.target) for x in model.graph.nodes] if hasattr(model, "graph") else None


def output_dtype(module):
    with torch.autocast("cpu", torch.bfloat16):
        return module(X).dtype


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*side effects")
@pytest.mark.filterwarnings("ignore:The tensor attributes .*_flat_weights")
@pytest.mark.parametrize(
    ("layer", "way"), [x for x in itertools.product(LAYERS, WAYS) if x not in BEYOND_TORCH]
)
def test_a_kept_model_converts_to_what_the_plain_one_does(layer, way):
    expected = WAYS[way](network(layer))
    model = network(layer)
    modules = list(model.modules())
    with amp_zoo.keep_fp32(model, "*"):
        result = WAYS[way](model)
        assert_identical(result(X), expected(X))
        assert ops(result) == ops(expected)
        assert list(result.state_dict()) == list(expected.state_dict())
        assert list(model.modules()) == modules
        assert output_dtype(model[0]) == torch.float32
    for module in (*model.modules(), *result.modules()):
        assert "_fp32_memberships" not in dir(module)


@pytest.mark.parametrize("layer", ["graph", "parametrized", "own state", "own reduce", "own copy"])
def test_a_copy_is_in_the_set_however_its_class_copies(layer):
    model = network(layer)
    with amp_zoo.keep_fp32(model, "1"):
        twin = copy.deepcopy(model)
        assert output_dtype(twin) == torch.float32
    assert output_dtype(twin) == torch.bfloat16


def test_a_module_that_is_parametrized_while_kept_can_be_copied():
    model = nn.Linear(4, 4)
    with amp_zoo.keep_fp32(model, ""):
        nn.utils.parametrizations.weight_norm(model)
        assert_identical(copy.deepcopy(model)(X), model(X))
    assert_identical(copy.deepcopy(model)(X), model(X))


def test_a_compiled_wrapper_is_pickled_as_a_plain_one():
    model = nn.Sequential(torch.compile(nn.Linear(4, 4), backend="eager"))
    plain_class = type(model[0])
    with amp_zoo.keep_fp32(model, "0"):
        assert type(WAYS["pickle"](model)[0]) is plain_class


def test_an_export_under_autocast_keeps_the_set():
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    model = Mixed(nn.Linear(4, 4), nn.Linear(4, 4))
    with amp_zoo.keep_fp32(model, "1"):
        program, expected = torch.export.export(model, (X,)), model(X)
    assert expected.dtype == torch.float32
    assert_identical(program.module()(X), expected)


def backward_autocast():
    """Return torch's setting as this thread sees it, and as a new thread does."""
    seen = [torch._functorch.config.backward_pass_autocast]
    thread = threading.Thread(
        target=lambda: seen.append(torch._functorch.config.backward_pass_autocast)
    )
    thread.start()
    thread.join()
    return seen


@pytest.mark.parametrize("own_value", ["same_as_forward", "off", [{"device_type": "cpu"}]], ids=str)
def test_the_compilers_setting_is_put_back_with_the_last_set(own_value, fresh_compiler_setting):
    model = network("built in")
    with torch._functorch.config.patch(backward_pass_autocast=own_value):
        before = backward_autocast()
        with amp_zoo.autocast(model):
            first = amp_zoo.keep_fp32(model, "0")
        second = amp_zoo.keep_fp32(model, "1")
        first.remove()
        first.remove()
        assert backward_autocast() == ["off", "off"]
        second.remove()
        assert backward_autocast() == before
        with pytest.raises(ValueError, match="matches no module"):
            amp_zoo.keep_fp32(model, "2")
        assert backward_autocast() == before
