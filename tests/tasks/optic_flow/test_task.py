from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision.models.optical_flow import raft_small
from torchvision.models.optical_flow.raft import CorrBlock

import amp_zoo
from amp_zoo.cli.main import main
from amp_zoo.data.images import write_png
from amp_zoo.engine.options.modules import matching
from amp_zoo.tasks.optic_flow.data.formats import read_flow
from amp_zoo.tasks.optic_flow.networks.raft_small import CorrelationPyramid
from tests.helpers import build_task, read_board, read_summary, run, write_video

MODELS = {
    "pwc_lite": [],
    "shared_pyramid": [],
    "motionnet": ["task.model.motionnet={frames:4,width:8}"],
    "raft_small": ["task.model.raft_small.iterations=4"],
}
BRIEF = ["trainer.steps=2", "trainer.batch_size=1", "data.val_samples=1"]


def model_overrides(name):
    return [f"task.model.name={name}", *MODELS[name]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", ["fp32", "amp", "amp_bf16"])
@pytest.mark.parametrize("model", MODELS)
def test_each_model_steps_in_each_precision(model, precision, device):
    overrides = [f"precision={precision}", "precision.initial_scale=64", f"device={device}"]
    summary = run(*model_overrides(model), *overrides, *BRIEF)
    assert summary["skipped_steps"] == 0
    assert summary["weights_sha256"] != summary["initial_weights_sha256"]
    assert summary["metrics"]["epe"] > 0
    assert "protected nothing" not in (summary["folder"] / "run.log").read_text()


@pytest.mark.parametrize("model", MODELS)
def test_reverse_flow_is_the_flow_of_the_reversed_frames_at_any_size(model):
    task = build_task(*model_overrides(model)).eval()
    frames = torch.rand(1, task.model.frame_count, 3, 21, 37)
    with torch.no_grad():
        both = task({"image": frames, "is_shown": True})
        flow, reverse = (task({"image": x})["flow"] for x in (frames, frames.flip(1)))
    assert flow.shape == (task.model.frame_count - 1, 2, 21, 37)
    torch.testing.assert_close(both["flow"], flow, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(both["reverse"], reverse.flip(0), atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_a_sample_that_is_not_marked_as_shown_has_pictures_too():
    task = build_task(*model_overrides("pwc_lite")).eval()
    batch = {"image": torch.rand(1, task.model.frame_count, 3, 32, 32), "pair": 0}
    assert task.pictures(batch, task(batch))


def test_raft_with_a_weights_file_is_torchvisions():
    stock = raft_small().eval()
    torch.save(stock.state_dict(), "raft.pth")
    task = build_task(
        *model_overrides("raft_small"), "task.model.raft_small.weights=raft.pth"
    ).eval()
    assert task.load_pretrained() == {"raft_small": str(Path("raft.pth").resolve())}
    frames = torch.rand(1, 2, 3, 128, 136)
    with torch.no_grad():
        expected = stock(*(2 * frames - 1).unbind(1), num_flow_updates=4)[-1]
        torch.testing.assert_close(task({"image": frames})["flow"], expected, atol=1e-4, rtol=0)


def test_rafts_lookup_equals_torchvisions_and_is_never_handed_to_cudnn(monkeypatch):
    ours, stock = CorrelationPyramid(num_levels=4, radius=3), CorrBlock(num_levels=4, radius=3)
    features = torch.randn(2, 2, 8, 16, 19, dtype=torch.float64, requires_grad=True)
    points = 30 * torch.rand(2, 2, 16, 19, dtype=torch.float64) - 5  # also beyond the edges
    grad_output = torch.randn(2, 4 * 49, 16, 19, dtype=torch.float64)
    to_cudnn, grid_sampler = [], torch.grid_sampler

    def record(image, grid, mode, padding_mode, align_corners):
        # torch's rule, in aten/src/ATen/native/GridSampler.cpp: bilinear, zeros and aligned corners
        to_cudnn.append((mode, padding_mode, align_corners) == (0, 0, True))
        return grid_sampler(image, grid, mode, padding_mode, align_corners)

    def look_up(block):
        block.build_pyramid(*features)
        values = block.index_pyramid(points)
        return values, torch.autograd.grad(values, features, grad_output)

    monkeypatch.setattr(torch, "grid_sampler", record)
    torch.testing.assert_close(look_up(ours), look_up(stock))
    assert to_cudnn == [False] * 4 + [True] * 4


def test_rafts_correlation_stays_fp32_beside_half_encoders():
    task, dtypes = build_task(*model_overrides("raft_small")), []
    raft = task.model.raft
    raft.feature_encoder.register_forward_hook(lambda m, args, output: dtypes.append(output.dtype))
    raft.corr_block.register_forward_hook(lambda m, *_: dtypes.append(m.corr_pyramid[0].dtype))
    with amp_zoo.autocast(task, keep_fp32=["model.raft.corr_block"]):
        task({"image": torch.rand(1, 2, 3, 32, 32)})
    assert dtypes == [torch.float16, torch.float32]


@pytest.mark.slow
def test_a_short_run_learns_and_logs_its_images():
    summary = run("trainer.steps=250", "data.val_samples=24")
    assert summary["metrics"]["epe"] < 0.75 * summary["metrics"]["zero_flow_epe"]
    kinds = {tag.split("/")[0] for tag in read_board(summary["folder"]).Tags()["images"]}
    assert kinds == {"frames", "flow", "warped", "occlusion"}


def test_motionnet_stops_with_the_cause_in_amp_naive():
    summary = run("experiment=motionnet", "precision=amp_naive", "data.val_samples=1", code=1)
    assert summary["steps"] == summary["skipped_steps"] < 50
    assert "smoothness" in summary["failure"]["loss_terms"]


@pytest.mark.learning
@pytest.mark.parametrize("recipe", ["sintel", "kitti"])
def test_full_size_recipes_take_real_steps(recipe, real_data):
    root = f"data.root={real_data / 'flow' / recipe}"
    summary = run(
        f"experiment={recipe}",
        root,
        "trainer.steps=2",
        "trainer.workers=0",
        "precision.initial_scale=64",
    )
    assert (summary["steps"], summary["skipped_steps"]) == (2, 0)


def test_a_users_video_trains_and_is_predicted_from_the_checkpoint_alone(tmp_path):
    frames = torch.randint(256, (6, 3, 50, 70), dtype=torch.uint8)
    video = write_video(tmp_path / "my clip, é.mp4", frames)
    trained = run("data=video", f"data.root={video}", "data.max_side=48", *BRIEF)
    assert trained["primary_metric"] == "photometric_error"

    Path("inputs").mkdir()
    video.rename("inputs/clip.mp4")
    for name in ("frame9", "frame10"):
        write_png(Path(f"inputs/tiny/{name}.png"), torch.rand(3, 5, 3))
    alone = (trained["folder"] / "checkpoints/last.pt").rename("alone.pt")
    folder = run("mode=predict", f"checkpoint={alone}", "input=inputs")["folder"] / "predictions"
    sizes = {f"clip_00000{number}": (50, 70) for number in range(5)} | {"tiny/frame9": (5, 3)}
    assert len(list(folder.rglob("*.*"))) == 2 * len(sizes) + 4  # each clip's movie and table
    for name, size in sizes.items():
        assert read_flow(folder / f"{name}.flo").shape == (2, *size)
        with Image.open(folder / f"{name}.png") as image:
            assert image.size == size[::-1]


@pytest.mark.parametrize("length", [2, 4, 5, 7, 9])
def test_stacked_prediction_gives_each_pair_its_own_flow(length, tmp_path):
    def infer(batch):
        assert batch["image"].shape[1] == 4
        first, second = batch["image"][0, :-1, 0], batch["image"][0, 1:, 0]
        return {"flow": (255 * torch.stack([first, second], dim=1)).round()}

    for number in range(length):
        write_png(tmp_path / f"in/{number}.png", torch.full((3, 2, 2), number, dtype=torch.uint8))
    task = build_task("task.model.name=motionnet", "task.model.motionnet.frames=4")
    assert task.predict(tmp_path / "in", tmp_path / "out", infer) == length - 1
    actual = [read_flow(tmp_path / f"out/{n}.flo")[:, 0, 0].tolist() for n in range(length - 1)]
    assert actual == [[n, n + 1] for n in range(length - 1)]


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("pwc_lite", "half"),
        ("pwc_lite", "amp_naive"),
        ("motionnet", "half"),
        ("motionnet", "amp_naive"),
        ("raft_small", "amp_naive"),
    ],
)
def test_an_unsafe_precision_applies_its_first_step_with_the_default_loss(model, precision):
    summary = run(*model_overrides(model), *BRIEF, "trainer.steps=1", f"precision={precision}")
    assert (summary["failure"], summary["steps"], summary["skipped_steps"]) == (None, 1, 0)
    assert summary["weights_sha256"] != summary["initial_weights_sha256"]
    assert summary["metrics"]["epe"] > 0


def test_raft_stops_in_half_and_says_to_use_amp(capsys):
    overrides = [*model_overrides("raft_small"), *BRIEF, "precision=half"]
    assert main(["device=cpu", *overrides, "output_dir=run"]) == 1
    failure = read_summary("run")["failure"]
    assert failure["step"] == 0
    assert "Use precision=amp" in failure["message"]
    assert "resume=run precision=amp" in capsys.readouterr().out
    evaluation = run("mode=evaluate", "checkpoint=run", code=1)
    assert "Traceback" in (evaluation["folder"] / "run.log").read_text()


def test_every_iteration_of_raft_gets_every_term():
    task = build_task(*model_overrides("raft_small"))
    flows = [torch.randn(2, 2, 16, 16, requires_grad=True) for _ in range(4)]
    for term in task.loss(flows, *torch.rand(2, 2, 3, 16, 16), torch.tensor(False)).values():
        assert all(x.abs().sum() > 0 for x in torch.autograd.grad(term, flows, retain_graph=True))


@pytest.mark.parametrize("model", MODELS)
def test_each_model_has_an_encoder_to_freeze(model):
    task = build_task(*model_overrides(model))
    found = matching(task, dict(task.named_modules()), "model.encoder", "trainer.freeze")
    assert len(found) == len(task.model.encoder_names) > 0
