"""A task written for the first release keeps working, whichever of `Task`'s later names it uses."""

import pytest
import torch
from torch import nn

import amp_zoo
from amp_zoo.engine.later_names import _GivesWay
from amp_zoo.engine.predictor import predictor_of
from amp_zoo.engine.task import records_of
from tests.engine.toys import Classifier, fit

RELEASED = {
    *("Part", "from_all_ranks", "primary_metric", "higher_is_better", "keep_fp32"),
    *("network_inputs", "compiled_modules", "stages", "begin_stage", "train_data", "collate"),
    *("optimizers", "learning_rate_factor", "losses", "after_step", "validation_data", "measure"),
    *("summarize", "pictures", "predict", "exported", "load_pretrained", "facts", "restore"),
}
LATER = sorted(set(dir(amp_zoo.Task)) - set(dir(nn.Module)) - RELEASED)
# How a task may take a name, and how it then reads a number from it.
KINDS = {
    "submodule": (lambda task, name: setattr(task, name, nn.PReLU()), lambda x: x.weight),
    "added": (lambda task, name: task.add_module(name, nn.PReLU()), lambda x: x.weight),
    "parameter": (lambda task, name: setattr(task, name, nn.Parameter(torch.ones(2))), sum),
    "buffer": (lambda task, name: task.register_buffer(name, torch.ones(2)), sum),
    "list": (lambda task, name: setattr(task, name, [0.5]), lambda x: x[0]),
}


def test_each_later_name_gives_way():
    assert "log" in LATER
    assert [x for x in LATER if not isinstance(vars(amp_zoo.Task).get(x), _GivesWay)] == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_task_that_took_the_later_names_trains_and_resumes_as_with_other_names(kind, caplog):
    take, read = KINDS[kind]

    def train(folder, names):
        class Older(Classifier):
            def losses(self, batch, progress):
                factor = sum(read(getattr(self, name)) for name in names)
                return factor * super().losses(batch, progress)["class"]

        for steps in (1, 2):
            task = Older()
            for name in names:
                take(task, name)
            summary = fit(task, folder, resume=True, precision="fp32", steps=steps)
        assert summary["status"] == "finished"
        return summary["metrics"], task

    names = [*LATER, "logged_values"]
    metrics, task = train("taken", names)
    assert metrics == train("other", [f"my_{name}" for name in names])[0]
    assert "after_transfer is not a method" in caplog.text
    with pytest.raises(amp_zoo.UserError, match=r"Give it a method predictor\(\)"):
        predictor_of(task, "predict()", "")


def test_a_method_called_predictor_is_not_mistaken_for_the_hook():
    class Older(Classifier):
        def predictor(self, features):
            return self.head(features)

    with pytest.raises(amp_zoo.UserError, match="inputs of Older"):
        predictor_of(Older(), "predict()", "")


def test_the_compiler_finds_our_log_or_the_tasks_own():
    ours, own = Classifier(), Classifier()
    own.log = nn.ReLU()
    try:
        torch.compile(lambda x: ours.log("size", x.sum()), backend="eager")(torch.ones(2))
        relu = torch.compile(lambda x: own.log(x), backend="eager", fullgraph=True)
        assert relu(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
    finally:
        torch.compiler.reset()
    assert records_of(ours).logged.means() == {"size": 2}
