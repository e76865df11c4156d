import pytest

from tests.export.test_graph import with_new_weights


@pytest.fixture
def checkpoint_of(monkeypatch):
    def make(network):
        monkeypatch.setattr("amp_zoo.tasks.perceptual.task.build_model", network)
        return with_new_weights(
            "perceptual", "task.keep_fp32=[]", "task.loss.layers=[relu1_2]", "data.crop=[32,48]"
        )

    return make
