import pytest
import torch
from torchvision.models.optical_flow import raft_small

from amp_zoo.tasks.optic_flow.geometry import resize_flow
from amp_zoo.tasks.optic_flow.model import build_model
from tests.helpers import assert_identical
from tests.tasks.exports import train_and_export
from tests.tasks.optic_flow.test_task import model_overrides


@pytest.mark.parametrize("model", ["pwc_lite", "motionnet"])
def test_the_exported_weights_predict_the_trained_flow_in_a_new_network(model):
    task, weights = train_and_export(*model_overrides(model))
    network = build_model(task.config.model).eval()
    frames = torch.rand(1, network.frame_count, 3, 64, 64)

    def predict():
        return resize_flow(network(frames, both_ways=False)[0], (64, 64))

    expected = task({"image": frames})["flow"]
    assert not torch.allclose(predict(), expected)
    network.load_state_dict(weights, strict=True)
    assert_identical(predict(), expected)


def test_the_exported_raft_predicts_the_trained_flow_in_torchvision_alone():
    task, weights = train_and_export(
        "task.model.name=raft_small", "task.model.raft_small.iterations=2"
    )
    network = raft_small().eval()
    frames = torch.rand(1, 2, 3, 128, 128)

    def predict():
        return network(*(2 * frames - 1).unbind(1), num_flow_updates=2)[-1]

    expected = task({"image": frames})["flow"]
    assert not torch.allclose(predict(), expected, atol=1e-3)
    network.load_state_dict(weights, strict=True)
    torch.testing.assert_close(predict(), expected, atol=1e-4, rtol=0)
    # What is left is the rounding of our correlation look-up, which has no weights.
    network.corr_block = task.model.raft.corr_block
    torch.testing.assert_close(predict(), expected)
