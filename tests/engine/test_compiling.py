import functools

import pytest
import torch

from amp_zoo.cli.main import main
from amp_zoo.engine.task import records_of
from tests.engine.toys import Classifier, fit
from tests.helpers import read_checkpoint, read_summary, run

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
    assert summary["compiled"] == ["body", "head"]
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


def test_a_graph_that_changes_late_in_a_stage_is_compiled_before_the_first_step(backend):
    class Switching(Classifier):
        compiled_methods = ("weighted",)

        def weighted(self, batch, is_late):
            return self(batch).square().mean() * (2 if is_late else 1)

        def losses(self, batch, progress):
            return {"size": self.weighted(batch, progress.fraction > 0.5)}

        def after_step(self, progress):
            graph_counts.add(len(graphs))

    graphs, graph_counts, task = backend(lambda graph: graph.forward), set(), Switching()
    summary = fit(task, precision="fp32", compile=True)
    assert (graph_counts, summary["recompilations"]) == ({2}, 0)
    assert (
        summary["weights_sha256"] == fit(Switching(), "eager", precision="fp32")["weights_sha256"]
    )
    assert "weighted" not in vars(task)


def test_compiling_again_in_a_later_step_is_reported_and_counted(backend, capsys):
    class Odd(Classifier):
        compiled_methods = ("losses",)

        def losses(self, batch, progress):
            return {"size": self(batch).square().mean() * (2 if progress.step == 4 else 1)}

    backend(lambda graph: graph.forward)
    assert fit(Odd(), precision="fp32", compile=True)["recompilations"] == 1
    assert "Step 4 was compiled again" in capsys.readouterr().err


def test_a_method_that_no_step_calls_is_not_listed_as_compiled(backend, capsys):
    backend(lambda graph: graph.forward)
    task = Classifier()
    task.compiled_methods = ["measure"]
    assert fit(task, precision="fp32", compile=True)["compiled"] == []
    assert "no step calls measure" in capsys.readouterr().err


def test_a_task_that_names_no_method_never_sees_a_later_step_early(backend):
    backend(lambda graph: graph.forward)
    task, steps = Classifier(), []
    task.losses = lambda batch, progress: steps.append(progress.step) or task(batch).square().mean()
    fit(task, precision="fp32", compile=True)
    assert steps == sorted(steps)


def test_graphs_that_run_without_cuda_graphs_are_reported_and_counted(backend, capsys):
    def declining(graph):
        torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] += 1
        return graph.forward

    task = Classifier()
    task.compiled_methods = ["losses"]
    backend(declining)
    assert fit(task, precision="fp32", compile=True)["skipped_cuda_graphs"] == 1
    assert "run without CUDA graphs" in capsys.readouterr().err


MOTIONNET = (
    *("experiment=motionnet", "task.model.motionnet.frames=5", "trainer.batch_size=4"),
    *("data.val_samples=1", "trainer.steps=3", "trainer.workers=0", "precision.initial_scale=1"),
    *("trainer.compile=true", "device=cuda"),
)


@pytest.mark.cuda
def test_a_compiled_sweep_gives_each_precision_its_own_fp32_set():
    main(["-m", "precision=amp_naive,amp", *MOTIONNET, "output_dir=sweep"])
    naive, amp = (read_summary(f"sweep/optic_flow-{x}-seed0") for x in ("amp_naive", "amp"))
    assert naive["skipped_steps"] > 0
    assert (amp["status"], amp["skipped_steps"], bool(amp["compiled"])) == ("finished", 0, True)


@pytest.mark.cuda
def test_a_repair_takes_effect_in_code_that_already_ran_compiled():
    class Fading(Classifier):
        """From step 3 on, the input of `root` is too small for its square to exist in fp16."""

        compiled_methods = ("rooted",)

        def __init__(self):
            super().__init__()
            self.root = Root()

        def rooted(self, batch, size):
            return self.root(size * self.body(batch["x"]).sigmoid()).mean()

        def losses(self, batch, progress):
            size = torch.full((), 1.0 if progress.step < 3 else 1e-4, device="cuda")
            return {"root": self.rooted(batch, size)}

    class Root(torch.nn.Module):
        def forward(self, x):
            return (x * x).sqrt()

    precision = {"name": "amp", "repair": True, "initial_scale": 64}
    summary = fit(Fading(), device="cuda", precision=precision, compile=True, steps=30)
    assert [(x["step"] > 3, x["keep_fp32"]) for x in summary["repairs"]] == [(True, ["root"])]
    assert (summary["status"], summary["compiled"]) == ("finished", ["rooted"])
    assert summary["skipped_steps"] == summary["repairs"][0]["step"] - 3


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
    task = Classifier()
    task.compiled_methods = ["losses"]
    summary = fit(task, device="cuda", precision=precision, compile=True)
    assert (summary["compiled"], summary["skipped_steps"]) == (["losses"], 0)


def test_a_value_is_logged_from_compiled_code():
    task = Classifier()
    try:
        torch.compile(lambda x: task.log("size", x.sum()), backend="eager")(torch.ones(2))
    finally:
        torch.compiler.reset()
    assert records_of(task).logged.means() == {"size": 2}
