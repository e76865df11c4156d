import functools
import http.server
import socket
import threading
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from torch import nn
from torchvision.transforms.functional import normalize

from amp_zoo.cli.main import main
from amp_zoo.errors import UserError
from amp_zoo.networks import weights
from amp_zoo.networks.smp_models import normalise_for
from amp_zoo.networks.weights import find_weights
from tests.helpers import assert_identical


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_the_first_source_that_answers_is_downloaded_once(server, tmp_path):
    published, model = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save(published.state_dict(), "net.pth")
    weights = find_weights("auto", "key", f"{server}/missing.pth", f"{server}/net.pth")
    weights.load_into(model, "key")
    assert weights.source == f"{server}/net.pth"
    assert_identical(model.state_dict(), published.state_dict())
    (tmp_path / "net.pth").unlink()
    assert find_weights("pretrained", "key", f"{server}/net.pth").tensors is not None


def test_auto_falls_back_loudly_and_pretrained_fails(server, caplog):
    assert find_weights("auto", "key", f"{server}/missing.pth").source.startswith("random")
    assert "USING RANDOM WEIGHTS" in caplog.text
    with pytest.raises(UserError, match="key=pretrained: cannot fetch"):
        find_weights("pretrained", "key", f"{server}/missing.pth")


def test_auto_gives_up_on_a_silent_server(server, monkeypatch):
    monkeypatch.setattr(weights, "PATIENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/net.pth"
        assert find_weights("auto", "key", url).tensors is None


def test_a_file_must_fit_the_network():
    safetensors.torch.save_file(nn.Linear(2, 3).state_dict(), "net.safetensors")
    with pytest.raises(UserError, match=r"key: net.safetensors does not fit.*weight"):
        find_weights("net.safetensors", "key").load_into(nn.Linear(2, 2), "key")


def test_a_pickled_model_is_not_executed():
    torch.save(nn.Linear(2, 2), "whole.pt")
    with pytest.raises(UserError, match="not a file of plain tensors"):
        find_weights("whole.pt", "key")


def test_a_misspelt_word_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'pretrained'"):
        find_weights("/somewhere/pretraind", "key")


def test_tensors_without_names_are_refused():
    torch.save({1: torch.ones(1)}, "numbered.pt")
    with pytest.raises(UserError, match="not a state_dict"):
        find_weights("numbered.pt", "key")


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("task=perceptual", "task.model.weights"),
        ("task=perceptual task.model.weights=random", "task.loss.weights"),
        ("task=mask_rcnn", "task.model.backbone_weights"),
        ("task=domain_adaptation", "task.model.weights"),
    ],
)
def test_without_a_hub_a_default_run_is_refused_with_the_key_for_random_weights(
    overrides, key, capsys
):
    assert main([*overrides.split(), "trainer.steps=4"]) == 2
    assert f"{key}=random" in capsys.readouterr().err
    assert not list(Path("outputs").iterdir())


@pytest.mark.parametrize("encoder", ["resnet18", "dpn68", "xception", "tu-vit_tiny_patch16_224"])
def test_an_encoder_is_normalised_as_timm_says_it_was_trained(encoder):
    name = {"xception": "legacy_xception"}.get(encoder, encoder.removeprefix("tu-"))
    published, image = timm.get_pretrained_cfg(name), torch.rand(3, 2, 2)
    expected = normalize(image, published.mean, published.std)
    torch.testing.assert_close(normalise_for(encoder)(image), expected)
