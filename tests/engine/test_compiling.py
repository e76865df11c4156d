import functools

import pytest
import torch

from tests.engine.toys import Classifier, fit
from tests.helpers import read_checkpoint, run

NATIVE_BF16 = {"name": "amp_bf16", "backend": "native", "keep_fp32": ["body.1"]}


@pytest.fixture
def backend(monkeypatch):
    """Traces as inductor does, and needs no C++ compiler. Lists each graph that it is given."""
    graphs = []

    def choose(function):
        def compile_graph(graph, inputs):
            graphs.append(graph)
            return function(graph)

        monkeypatch.setattr(torch, "compile", functools.partial(stock, backend=compile_graph))
        return graphs

    stock = torch.compile
    yield choose
    torch.compiler.reset()


@pytest.mark.parametrize("precision", ["fp32", NATIVE_BF16], ids=["fp32", "bf16"])
def test_a_compiled_run_keeps_its_names_fp32_set_and_result(backend, precision):
    graphs, task = backend(lambda graph: graph.forward), Classifier()
    summary = fit(task, precision=precision, compile=True)
    assert graphs
    assert summary["compiled"] == ["losses"]
    wanted = fit(Classifier(), "eager", precision=precision)
    assert summary["weights_sha256"] == wanted["weights_sha256"]
    assert read_checkpoint("run")["model"].keys() == Classifier().state_dict().keys()


def test_where_the_compiler_fails_the_run_says_so_and_goes_on(backend, capsys):
    backend(lambda graph: 1 / 0)
    summary = fit(Classifier(), precision="fp32", compile=True)
    assert "goes on uncompiled" in capsys.readouterr().err
    assert summary["compiled"] == []
    wanted = fit(Classifier(), "eager", precision="fp32")
    assert summary["weights_sha256"] == wanted["weights_sha256"]


def test_emulation_is_not_compiled(capsys):
    assert fit(Classifier(), compile=True)["compiled"] == []
    assert "trainer.compile is off" in capsys.readouterr().err


@pytest.mark.learning
@pytest.mark.parametrize(
    "task", ["optic_flow", "perceptual", "mask_rcnn", "keypoint_rcnn", "domain_adaptation"]
)
def test_inductor_compiles_each_task(task):
    brief = ("precision=fp32", "trainer.steps=4", "data.val_samples=1", "trainer.compile=true")
    assert run(f"task={task}", *brief)["compiled"]


@pytest.mark.cuda
def test_inductor_compiles_around_the_fp32_set_on_a_gpu():
    precision = {"name": "amp", "keep_fp32": ["body.1"], "initial_scale": 64}
    summary = fit(Classifier(), device="cuda", precision=precision, compile=True)
    assert (summary["compiled"], summary["skipped_steps"]) == (["losses"], 0)
