import colorsys
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
from scipy.ndimage import gaussian_filter
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import amp_zoo
from amp_zoo.data.images import read_image, write_png
from amp_zoo.data.photos import photo_files
from amp_zoo.tasks.perceptual.data.degradation import degrade
from amp_zoo.tasks.perceptual.metrics import score_image
from tests.helpers import (
    DEVICES,
    assert_identical,
    build_task,
    job,
    read_board,
    read_checkpoint,
    refusal,
    run,
)
from tests.tasks.device_checks import finished

BRIEF = [
    *("task=perceptual", "trainer.steps=2", "trainer.batch_size=2", "precision.initial_scale=64"),
    *("data.val_samples=1", "data.max_side=64", "task.loss.layers=[relu1_2,relu2_2]"),
]


def data_config(*overrides):
    return job("task=perceptual", *overrides).task_config.data


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", ["fp32", "amp", "amp_bf16", "amp_naive", "half"])
def test_each_precision_steps_offline(precision, device):
    options = [f"precision={precision}", f"device={device}", "task.loss.style_weight=1"]
    summary = run(*BRIEF, *options, "data.crop=[32,32]", "trainer.steps=1")
    assert summary["skipped_steps"] == 0
    assert summary["metrics"]["psnr"] != summary["initial_metrics"]["psnr"]
    assert all(source.startswith("random") for source in summary["pretrained"].values())
    assert "protected nothing" not in (summary["folder"] / "run.log").read_text()
    tags = read_board(summary["folder"]).Tags()
    assert {"loss/feature", "loss/style", "loss/pixel"} < set(tags["scalars"])
    assert "input_output_target/sample_0" in tags["images"]


def test_the_default_network_is_the_stated_unet_with_an_fp32_output():
    task = build_task("task=perceptual").eval()
    stock = smp.Unet(
        "resnet18", encoder_weights=None, decoder_channels=(32, 32, 32, 32, 16), classes=3
    )
    stock.load_state_dict(task.model.net.state_dict())
    image = torch.rand(1, 3, 32, 64)
    expected = stock.eval()(task.model.normalise(image)).sigmoid()
    torch.testing.assert_close(task({"image": image}), expected)
    with amp_zoo.autocast(task, torch.bfloat16, task.keep_fp32):
        assert task.model.net.encoder(image)[-1].dtype == torch.bfloat16
        assert task({"image": image}).dtype == torch.float32


@pytest.mark.parametrize(
    "architecture", ["unetplusplus", "manet", "linknet", "fpn", "deeplabv3plus"]
)
def test_other_architectures_keep_any_size(architecture):
    task = build_task("task=perceptual", f"task.model.architecture={architecture}").eval()
    assert task({"image": torch.rand(1, 3, 37, 5)}).shape == (1, 3, 37, 5)


@pytest.mark.parametrize(
    ("encoder", "stock"),
    [
        ("resnet18", torchvision.models.resnet18),
        ("tu-resnet18", lambda: timm.create_model("resnet18")),
    ],
)
def test_encoder_weights_load_from_a_file(encoder, stock):
    tensors = stock().state_dict()
    torch.save(tensors, "encoder.pth")
    task = build_task(
        "task=perceptual",
        f"task.model.encoder={encoder}",
        "task.model.weights=encoder.pth",
        "task.loss.weights=random",
    )
    task.load_pretrained()
    assert torch.equal(next(task.model.net.encoder.parameters()), tensors["conv1.weight"])


def test_a_wrong_encoder_gets_the_nearest(capsys):
    assert "mean 'resnet18'" in refusal(capsys, "task=perceptual", "task.model.encoder=resnet-18")


def test_degradations():
    image = 0.25 + torch.rand(2, 3, 64, 64) / 2
    assert_identical(degrade(image, data_config()), image)
    noise = degrade(image, data_config("data.noise=0.05")) - image
    assert noise.std().item() == pytest.approx(0.05, rel=0.05)
    blurred = gaussian_filter(image.numpy(), (0, 0, 2, 2), mode="mirror", truncate=3)
    torch.testing.assert_close(degrade(image, data_config("data.blur=2")), torch.tensor(blurred))
    stripes = (torch.arange(64.0) % 2).expand(1, 3, 64, 64)
    assert (degrade(stripes, data_config("data.downscale=4")) - 0.5).abs().max() < 0.05


def test_paired_folders_stay_aligned_and_the_split_is_disjoint(capsys):
    for number in range(10):
        clean = torch.randint(200, (3, 80, 90), dtype=torch.uint8)
        write_png(Path(f"pairs/target/a/{number}.png"), clean)
        write_png(Path(f"pairs/input/a/{number}.PNG"), clean + 51)
    task = build_task("task=perceptual", "data=paired", "data.root=pairs", "data.zoom=[0.8,1.5]")
    data = task.data
    for loaded in (data.train[0], data.train[8], data.validation[0]):
        sample = finished(task, loaded)
        torch.testing.assert_close(sample["image"], sample["target"] + 0.2)
    files = [clip.path for part in (data.train, data.validation) for clip in part.clips]
    assert (len(data.validation), len(files), len(set(files))) == (1, 10, 10)
    summary = run(*BRIEF, "data=paired", "data.root=pairs")
    assert summary["metrics"]["input_psnr"] == pytest.approx(13.98, abs=0.05)
    # An offset leaves the structure alone. What remains is the luminance term of the two means.
    dark, bright = 99.5 / 255, 150.5 / 255
    luminance = 2 * dark * bright / (dark**2 + bright**2)
    assert summary["metrics"]["input_ssim"] == pytest.approx(luminance, abs=0.01)

    Path("pairs/target/a/3.png").unlink()
    assert "3.PNG" in refusal(capsys, *BRIEF, "data=paired", "data.root=pairs")


def test_metrics_equal_a_librarys():
    target = torch.rand(3, 16, 16)
    vivid = (target.mean(0) + 1.5 * (target - target.mean(0))).clamp(0, 1)

    def saturation(image):
        return sum(colorsys.rgb_to_hsv(*rgb)[1] for rgb in image.flatten(1).T.tolist()) / 256

    def score(prediction):
        return {name: x.item() for name, x in score_image(prediction, target).items()}

    scores = score(vivid)
    assert scores["psnr"] == pytest.approx(peak_signal_noise_ratio(target.numpy(), vivid.numpy()))
    assert scores["saturation_shift"] == pytest.approx(
        saturation(vivid) - saturation(target), abs=1e-5
    )
    assert scores["saturation_shift"] > 0.1
    tinted = target + torch.tensor([0.06, -0.03, 0.0]).view(3, 1, 1)
    assert score(tinted)["colour_shift"] == pytest.approx(0.03, abs=1e-6)
    assert score(target) == pytest.approx(
        {"psnr": 100, "ssim": 1, "colour_shift": 0, "saturation_shift": 0}
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(11, 11), (120, 75)])
def test_ssim_equals_scikit_images(size, device):
    target = read_image(photo_files("validation")[0])[:, : size[0], : size[1]] / 255
    prediction = (target + 0.05 * torch.randn_like(target)).clamp(0, 1)
    options = {"gaussian_weights": True, "use_sample_covariance": False}
    expected = structural_similarity(
        prediction.numpy(), target.numpy(), channel_axis=0, data_range=1, **options
    )
    scores = score_image(prediction.to(device), target.to(device))
    assert scores["ssim"].item() == pytest.approx(expected, abs=2e-5)


def test_a_users_images_train_evaluate_and_are_predicted_at_their_own_size():
    sizes = {"a": (1, 1), "b/c d": (33, 70), "e": (100, 31)}
    for name, size in sizes.items():
        write_png(Path(f"mine/{name}.png"), torch.rand(3, *size))
    trained = run(*BRIEF, "data=images", "data.root=mine", "data.noise=0.1", "data.blur=1")
    checkpoint = f"checkpoint={trained['folder']}"
    assert run("mode=evaluate", checkpoint)["metrics"] == trained["metrics"]
    Path("mine").rename("moved")
    folder = run("mode=predict", checkpoint, "input=moved")["folder"] / "predictions"
    assert {name: read_image(folder / f"{name}.png").shape[1:] for name in sizes} == sizes


@pytest.mark.parametrize(
    ("options", "count"), [([], 1), (["data.crop=[32,32]"], 0), (["data.zoom=[2,2]"], 0)]
)
def test_enlarging_small_images_to_fill_the_crop_gets_one_warning(options, count, caplog):
    for name in "abc":
        write_png(Path(f"mine/{name}.png"), torch.rand(3, 32, 48))
    run(*BRIEF, "data=images", "data.root=mine", "data.crop=[64,64]", "trainer.workers=0", *options)
    assert caplog.text.count(".png is enlarged 2.0 times, from 32×48") == count


@pytest.mark.learning
@pytest.mark.parametrize("precision", ["fp32", "amp"])
def test_the_default_run_reconstructs_held_out_photos(precision):
    metrics = run("task=perceptual", f"precision={precision}")["metrics"]
    assert metrics["psnr"] >= 26
    assert abs(metrics["saturation_shift"]) < 0.08  # too strong a feature term leaves images grey


def test_batch_norm_stops_counting_at_its_fraction_of_the_run_whatever_the_evaluations():
    options = ["trainer.steps=4", "trainer.eval_every=3", "task.freeze_statistics_from=0.5"]
    model = read_checkpoint(run(*BRIEF, *options)["folder"])["model"]
    assert model["model.net.encoder.bn1.num_batches_tracked"] == 2
