"""Cases for the diagnoser that call real libraries, with tiny random weights.

The cases are model-written and model-labelled. They were labelled by `plain_errors` alone, under
emulated AMP, before the diagnoser first saw them; none was checked on a GPU. Some weights are
scaled by hand to stand in for what training does to them.

A faulty case raises, is not finite or is over 25% off at every loss scale, and is cured by keeping
its `modules` in fp32. A healthy case is within about 2%, or shows only rounding noise. Each
"Measured" line gives the relative errors of the loss and of the whole gradient.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from torch import distributions, nn

import amp_zoo

FP16, BF16 = torch.float16, torch.bfloat16


@dataclass(frozen=True)
class Case:
    function: Callable
    dtype: torch.dtype
    needs: tuple[str, ...]
    modules: tuple[str, ...]
    kinds: tuple[str, ...]

    @property
    def faulty(self):
        return bool(self.kinds)

    def build(self):
        torch.manual_seed(0)
        return self.function()


CASES = {}


def case(dtype, needs="", modules="", kinds=""):
    """Register a function that returns `(model, loss_fn)`. With no `kinds`, it is healthy."""

    def register(function):
        answer = [tuple(words.split()) for words in (needs, modules, kinds)]
        CASES[function.__name__] = Case(function, dtype, *answer)
        return function

    return register


def plain_pass(case, precision, scale=1.0):
    """Return the loss and the unscaled gradient of a newly built model, run in `precision`."""
    model, loss_fn = case.build()
    with precision(model):
        loss = loss_fn(model)
    loss = loss[0] if isinstance(loss, tuple) else loss
    (loss.float() * scale).backward()
    parameters = (nn.ModuleDict(model) if isinstance(model, dict) else model).parameters()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    return loss.item(), torch.cat([g.flatten() for g in gradients]).double() / scale


def plain_errors(case, keep_fp32=()):
    """Return the relative errors of the loss and of the gradient at the best loss scale."""

    def fp32(model):  # also switches off a case's own autocast block
        return mock.patch("torch.autocast", lambda *args, **kwargs: contextlib.nullcontext())

    amp = functools.partial(amp_zoo.autocast, dtype=case.dtype, keep_fp32=keep_fp32)
    true_loss, true_gradient = plain_pass(case, fp32)
    assert math.isfinite(true_loss) and 0 < true_gradient.norm() < math.inf
    errors = []
    for exponent in range(-12, 25, 4) if case.dtype == FP16 else [0]:
        loss, gradient = plain_pass(case, amp, 2.0**exponent)
        error = (gradient - true_gradient).norm() / true_gradient.norm()
        errors.append(error.nan_to_num(math.inf, math.inf).item())
    return abs(loss / true_loss - 1), min(errors)


class Apply(nn.Module):
    """A function as a module, so that it has a name."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def images(count, height, width=None, channels=3):
    """Smooth synthetic images in [0, 1], with a little fine texture."""
    size = (height, width or height)
    coarse = torch.rand(count, channels, size[0] // 8 + 1, size[1] // 8 + 1)
    smooth = F.interpolate(coarse, size, mode="bicubic")
    return (smooth + 0.02 * torch.randn_like(smooth)).clamp(0, 1)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.GELU(), nn.Linear(32, outputs))


def convnet(outputs=3):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, outputs, 3, padding=1)
    )


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=4,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def tiny_vae():
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        norm_num_groups=2,
    )


# Faulty cases


@case(FP16, "transformers", "model.layers.1.mlp.down_proj", "overflow")
def llama_massive_activation():
    """One channel of one MLP is huge, as in models pretrained in bf16.

    Measured: loss not finite, gradient not finite; cured, gradient 2%.
    """
    model, tokens = tiny_llama(), torch.randint(100, (2, 16))
    block = model.model.layers[1].mlp
    with torch.no_grad():
        block.gate_proj.weight[5] *= 400
        block.up_proj.weight[5] *= 400
        block.down_proj.weight[7, 5] = 50
    return model, lambda model: model(tokens, labels=tokens).loss


@case(FP16, "diffusers", "decoder.up_blocks.0.upsamplers.0.conv", "overflow")
def vae_decoder_overflow():
    """The decoder's activations grow past 65504, as in SDXL's VAE. It has its own block.

    Measured: loss not finite, gradient not finite; cured, gradient 0.094%.
    """
    model, x = tiny_vae(), 2 * images(2, 16) - 1
    with torch.no_grad():
        model.decoder.up_blocks[0].resnets[1].conv2.weight *= 1000
        model.decoder.up_blocks[0].upsamplers[0].conv.weight *= 300

    def loss_fn(model):
        with torch.autocast("cpu", dtype=FP16):
            return F.mse_loss(model(x, sample_posterior=True).sample, x)

    return model, loss_fn


@case(FP16, "transformers", "transformer.h.1.attn", "overflow")
def gpt2_attention_logits():
    """Eager attention overflows in the query-key matmul of a layer with large projections.

    Measured: loss not finite, gradient not finite; cured, gradient 0.053%.
    """
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=2, attn_implementation="eager")
    model, tokens = GPT2LMHeadModel(config), torch.randint(100, (2, 16))
    with torch.no_grad():
        model.transformer.h[1].attn.c_attn.bias[[0, 32]] = 300
    return model, lambda model: model(tokens, labels=tokens).loss


@case(FP16, "pytorch_msssim", "criterion", "overflow")
def ms_ssim_ct_slices():
    """MS-SSIM squares 12-bit CT values before it filters them.

    Measured: loss not finite, gradient not finite; cured, gradient 0.064%.
    """
    from pytorch_msssim import MS_SSIM

    clean = images(1, 48)
    noisy = clean + 0.05 * torch.randn_like(clean)
    model = nn.ModuleDict({"net": convnet(), "criterion": MS_SSIM(data_range=4095, win_size=3)})

    def loss_fn(model):
        restored = noisy + 0.1 * model["net"](noisy)
        return 1 - model["criterion"](4095 * restored, 4095 * clean)

    return model, loss_fn


@case(BF16, "torchvision", "rotate", "rounding")
def rotation_consistency():
    """torchvision builds the sampling grid of a rotation with a matmul.

    Measured: loss 4600%, gradient 9.5%; cured, gradient 0.32%.
    """
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms.functional import rotate

    turn = functools.partial(rotate, angle=2.0, interpolation=InterpolationMode.BILINEAR)
    x = images(1, 32, 640)
    turned = turn(x)
    model = nn.ModuleDict({"net": convnet(), "rotate": Apply(turn)})

    def loss_fn(model):
        restored = x + 0.03 * model["net"](x)
        return F.mse_loss(model["rotate"](restored), turned)

    return model, loss_fn


@case(BF16, "", "log_prob", "rounding overflow nan_gradient")
def squashed_gaussian_policy():
    """SAC's tanh rounds to 1, whose inverse is infinite.

    Measured: loss not finite, gradient not finite; cured, gradient 0.34%.
    """

    def log_prob(output):
        mean, raw_std = output.chunk(2, -1)
        normal = distributions.Normal(mean, 0.1 + 0.2 * raw_std.sigmoid())
        policy = distributions.TransformedDistribution(
            normal, distributions.TanhTransform(), validate_args=False
        )
        return policy.log_prob(policy.rsample())

    model = nn.ModuleDict({"actor": mlp(12, 8), "log_prob": Apply(log_prob)})
    x = 7 * torch.randn(64, 12)
    return model, lambda model: model["log_prob"](model["actor"](x)).mean()


@case(BF16, "", "likelihood", "rounding dtype_error")
def gaussian_process_head():
    """A rounded linear kernel is no longer positive definite, so the Cholesky factor fails.

    Measured: raises ValueError; cured, gradient 1.3%.
    """

    def likelihood(features, target):
        kernel = features @ features.T + 0.01 * torch.eye(len(features))
        return -distributions.MultivariateNormal(torch.zeros(len(target)), kernel).log_prob(target)

    model = nn.ModuleDict({"features": mlp(8, 16), "likelihood": Apply(likelihood)})
    x = 4 * torch.randn(48, 8)
    return model, lambda model: model["likelihood"](model["features"](x), x[:, 0] / 4)


@case(BF16, "", "orthogonalise", "dtype_error")
def svd_rotation_head():
    """The SVD that projects nine numbers onto a rotation has no half kernel.

    Measured: raises NotImplementedError; cured, gradient 0.42%.
    """

    def orthogonalise(matrix):
        u, _, vh = torch.linalg.svd(matrix)
        return u @ vh

    model = nn.ModuleDict({"net": mlp(16, 9), "orthogonalise": Apply(orthogonalise)})
    x, target = torch.randn(16, 16), torch.linalg.qr(torch.randn(16, 3, 3)).Q

    def loss_fn(model):
        matrix = model["net"](x).view(-1, 3, 3) + torch.diag(torch.tensor([3, 2, 1]))
        return F.mse_loss(model["orthogonalise"](matrix), target)

    return model, loss_fn


@case(BF16, "torchvision", "0", "rounding")
def tabular_year_column():
    """A raw column of years is rounded to multiples of 8 before BatchNorm centres it.

    Measured: loss 2.6%, gradient 58%; cured, gradient 0.38%.
    """
    from torchvision.ops import MLP

    model = MLP(4, [32, 32, 1], norm_layer=nn.BatchNorm1d, activation_layer=nn.GELU)
    x = torch.randn(64, 4)
    target = x[:, :1] + x[:, 1:2]
    x[:, 0] = (2015 + 4 * x[:, 0]).round()
    return model, lambda model: F.mse_loss(model(x), target)


@case(FP16, "kornia", "edges", "underflow nan_gradient")
def sobel_flat_regions():
    """An epsilon of 1e-12 under Sobel's square root becomes 0 where the image is masked.

    Measured: loss under 0.01%, gradient not finite; cured, gradient 0.12%.
    """
    from kornia.filters import Sobel

    x = images(2, 32)
    mask = torch.ones(32, 32, dtype=torch.bool).triu()
    model = nn.ModuleDict({"net": convnet(), "edges": Sobel(eps=1e-12)})
    target = model["edges"](x * mask)
    return model, lambda model: F.mse_loss(model["edges"](model["net"](x) * mask), target)


@case(FP16, "timm", "head.pool", "underflow nan_gradient overflow rounding")
def timm_bilinear_pooling():
    """The signed square root of bilinear pooling meets zeros, and its 1e-10 guard is lost.

    Measured: loss 0.019%, gradient not finite; cured, gradient 3.7%.
    """
    import timm

    def pool(features):
        features = features.relu().flatten(2)
        return F.normalize((features @ features.mT + 1e-10).sqrt().flatten(1))

    backbone = timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), num_classes=0)
    head = nn.ModuleDict({"pool": Apply(pool), "fc": nn.Linear(256, 5)})
    x, labels = images(4, 64), torch.randint(5, (4,))

    def loss_fn(model):
        pooled = model["head"]["pool"](model["backbone"].forward_features(x))
        logits = model["head"]["fc"](pooled)
        return F.cross_entropy(logits, labels), logits

    return nn.ModuleDict({"backbone": backbone, "head": head}), loss_fn


@case(BF16, "diffusers", "schedule", "rounding")
def learned_timestep_warp():
    """A learned map gives timesteps up to 1000, too coarse in bf16 for a sinusoidal embedding.

    Measured: loss 0.45%, gradient 31%; cured, gradient 0.42%.
    """
    from diffusers.models.embeddings import TimestepEmbedding, Timesteps

    schedule = nn.Linear(1, 1)
    nn.init.constant_(schedule.weight, 999)
    model = nn.ModuleDict(
        {"schedule": schedule, "waves": Timesteps(32, True, 0), "embed": TimestepEmbedding(32, 16)}
    )
    t, target = torch.rand(32, 1), torch.randn(32, 16)

    def loss_fn(model):
        return F.mse_loss(model["embed"](model["waves"](model["schedule"](t)[:, 0])), target)

    return model, loss_fn


@case(FP16, "segmentation_models_pytorch", "bce", "dtype_error")
def sigmoid_head_bce():
    """Autocast refuses `BCELoss`. The model is a dict, and `loss_fn` has its own block.

    Measured: raises RuntimeError; cured, gradient 0.035%.
    """
    from segmentation_models_pytorch.base import SegmentationHead

    net = nn.Sequential(convnet(8), SegmentationHead(8, 1, activation="sigmoid", upsampling=2))
    x, mask = images(2, 16), (images(2, 32, channels=1) > 0.4).float()

    def loss_fn(model):
        with torch.autocast("cpu", dtype=FP16):
            return model["bce"](model["net"](x), mask)

    return {"net": net, "bce": nn.BCELoss()}, loss_fn


@case(BF16, "transformers", "model.encoder.layers.0.self_attn", "rounding")
def bart_key_offset():
    """A large key bias, as in Qwen2, changes nothing in fp32 but swamps the keys in bf16.

    Measured: loss 1.1%, gradient 39%; cured, gradient 0.89%.
    """
    from transformers import BartConfig, BartForConditionalGeneration

    config = BartConfig(
        vocab_size=100,
        d_model=32,
        encoder_layers=2,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        init_std=0.2,
    )
    model, tokens = BartForConditionalGeneration(config).eval(), torch.randint(3, 100, (2, 16))
    nn.init.normal_(model.model.encoder.layers[0].self_attn.k_proj.bias, std=400)
    return model, lambda model: model(tokens, labels=tokens).loss


@case(FP16, "timm", "patch_embed.proj", "overflow")
def vit_raw_satellite_bands():
    """Raw 16-bit pixels overflow in the patch embedding of a ViT.

    Measured: loss not finite, gradient not finite; cured, gradient 0.042%.
    """
    from timm.models import VisionTransformer

    model = VisionTransformer(32, 8, num_classes=5, embed_dim=32, depth=2, num_heads=2)
    x, labels = 65535 * images(4, 32), torch.randint(5, (4,))
    return model, lambda model: F.cross_entropy(model(x), labels)


# Healthy cases


@case(FP16, "transformers")
def llama_left_padding():
    """Left padding leaves rows of the attention mask fully masked.

    Measured: loss under 0.01%, gradient 0.057%.
    """
    model, tokens = tiny_llama(), torch.randint(100, (2, 16))
    mask = torch.ones_like(tokens)
    mask[0, :6] = 0
    labels = tokens.masked_fill(mask.roll(1, 1) * mask == 0, -100)
    return model, lambda model: model(tokens, attention_mask=mask, labels=labels).loss


@case(BF16, "transformers peft")
def dora_checkpointed():
    """DoRA with zero B matrices, dropout and gradient checkpointing, in its own block.

    Measured: loss under 0.01%, gradient 0.58%.
    """
    from peft import LoraConfig, get_peft_model

    base, tokens = tiny_llama(), torch.randint(100, (2, 16))
    base.gradient_checkpointing_enable({"use_reentrant": False})
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], use_dora=True, lora_dropout=0.1)

    def loss_fn(model):
        with torch.autocast("cpu", dtype=BF16):
            return model(tokens, labels=tokens).loss

    return get_peft_model(base, config).train(), loss_fn


@case(FP16, "transformers")
def clip_hot_logits():
    """CLIP with its logit scale at the ceiling of 100. `loss_fn` returns a tuple.

    Measured: loss 0.04%, gradient 0.13%.
    """
    from transformers import CLIPConfig, CLIPModel

    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    size["num_attention_heads"] = 4
    config = CLIPConfig(
        text_config={**size, "vocab_size": 100, "bos_token_id": 0, "eos_token_id": 2},
        vision_config={**size, "image_size": 32, "patch_size": 8},
        projection_dim=16,
        logit_scale_init_value=math.log(100),
    )
    x, tokens = 4 * images(6, 32) - 2, torch.randint(3, 100, (6, 8))

    def loss_fn(model):
        output = model(input_ids=tokens, pixel_values=x, return_loss=True)
        return output.loss, {"logits": output.logits_per_image}

    return CLIPModel(config), loss_fn


@case(BF16, "transformers")
def mamba_scan():
    """A selective scan multiplies many exponentials.

    Measured: loss under 0.01%, gradient 0.41%.
    """
    from transformers import MambaConfig, MambaForCausalLM

    config = MambaConfig(vocab_size=100, hidden_size=16, state_size=4, num_hidden_layers=2)
    tokens = torch.randint(100, (2, 16))
    return MambaForCausalLM(config), lambda model: model(tokens, labels=tokens).loss


@case(BF16, "transformers")
def bert_masked_tokens():
    """BERT with dropout and padding, whose key biases have a true gradient of 0.

    Measured: loss 0.12%, gradient 0.47%.
    """
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    tokens = torch.randint(2, 100, (4, 16))
    tokens[0, 10:] = 0
    hidden = (torch.rand(4, 16) < 0.2) & (tokens > 0)
    inputs, labels = tokens.masked_fill(hidden, 1), tokens.masked_fill(~hidden, -100)
    return BertForMaskedLM(config), lambda model: model(inputs, tokens > 0, labels=labels).loss


@case(FP16, "diffusers")
def vae_tiny_kl_weight():
    """A VAE that samples its latent, with a KL weight of 1e-6. `loss_fn` returns a tuple.

    Measured: loss 0.025%, gradient 0.12%.
    """
    model, x = tiny_vae(), 2 * images(2, 16) - 1

    def loss_fn(model):
        posterior = model.encode(x).latent_dist
        image, kl = model.decode(posterior.sample()).sample, posterior.kl().mean()
        return F.mse_loss(image, x) + 1e-6 * kl, {"image": image, "kl": kl.item()}

    return model, loss_fn


@case(BF16, "diffusers")
def dit_min_snr():
    """A diffusion transformer with integer timesteps up to 999 and min-SNR weights.

    Measured: loss 0.063%, gradient 0.55%.
    """
    from diffusers import DDPMScheduler, DiTTransformer2DModel
    from diffusers.training_utils import compute_snr

    model = DiTTransformer2DModel(2, 8, in_channels=4, num_layers=2, sample_size=8)
    scheduler, x = DDPMScheduler(), torch.randn(4, 4, 8, 8)
    t, labels = torch.tensor([3, 257, 701, 999]), torch.randint(1000, (4,))

    def loss_fn(model):
        noise, snr = torch.randn_like(x), compute_snr(scheduler, t)
        prediction = model(scheduler.add_noise(x, noise, t), t, labels).sample
        return ((prediction - noise).square().mean((1, 2, 3)) * snr.clamp(max=5) / snr).mean()

    return model, loss_fn


@case(FP16, "timm")
def swin_v2_cosine_attention():
    """Cosine attention with shifted-window masks and stochastic depth.

    Measured: loss 0.01%, gradient 0.4%.
    """
    from timm.models import SwinTransformerV2

    model = SwinTransformerV2(
        32, num_classes=5, embed_dim=16, depths=(2, 2), num_heads=(2, 2), window_size=4
    )
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            nn.init.constant_(module.weight, 0.5)
    x, labels = 4 * images(4, 32) - 2, torch.randint(5, (4,))
    return model, lambda model: F.cross_entropy(model(x), labels)


@case(BF16, "timm")
def vit_distillation():
    """A student with a layer scale of 1e-6 learns from a frozen teacher. The model is a dict.

    Measured: loss 0.059%, gradient 0.74%.
    """
    from timm.models import VisionTransformer

    size = {"num_classes": 10, "embed_dim": 32, "depth": 2, "num_heads": 2}
    student = VisionTransformer(32, 8, init_values=1e-6, **size)
    teacher = VisionTransformer(32, 8, **size).eval().requires_grad_(False)
    x = 4 * images(4, 32) - 2

    def loss_fn(model):
        with torch.no_grad():
            target = (model["teacher"](x) / 0.07).softmax(-1)
        return F.cross_entropy(model["student"](x), target)

    return {"student": student, "teacher": teacher}, loss_fn


@case(FP16, "segmentation_models_pytorch")
def dice_large_mask():
    """Dice and focal losses sum over more than 65504 pixels.

    Measured: loss under 0.01%, gradient 0.022%.
    """
    from segmentation_models_pytorch.losses import DiceLoss, FocalLoss

    x = images(1, 384)
    mask = (x[:, :1] > 0.3).long()
    model = nn.ModuleDict(
        {"net": nn.Conv2d(3, 1, 1), "dice": DiceLoss("binary"), "focal": FocalLoss("binary")}
    )

    def loss_fn(model):
        logits = model["net"](x)
        return model["dice"](logits, mask) + model["focal"](logits, mask)

    return model, loss_fn


@case(FP16, "torchvision")
def roi_align_focal():
    """RoIAlign with boxes in pixels, and a focal loss at a prior of 1%.

    Measured: loss 0.04%, gradient 0.025%.
    """
    from torchvision.ops import RoIAlign, sigmoid_focal_loss

    model = nn.ModuleDict(
        {"net": convnet(4), "pool": RoIAlign(3, 1 / 32, 2, aligned=True), "head": mlp(36, 5)}
    )
    nn.init.constant_(model["head"][2].bias, -4.6)
    x, corners = images(1, 32), 500 * torch.rand(12, 2)
    boxes = torch.cat([corners, corners + 100 + 400 * torch.rand(12, 2)], 1)
    target = F.one_hot(torch.randint(5, (12,)), 5).float()

    def loss_fn(model):
        logits = model["head"](model["pool"](model["net"](x), [boxes]).flatten(1))
        return sigmoid_focal_loss(logits, target, reduction="mean")

    return model, loss_fn


@case(BF16, "kornia")
def lab_colour_loss():
    """A loss in Lab space takes cube roots and has thresholds.

    Measured: loss 0.015%, gradient 0.25%.
    """
    from kornia.color import RgbToLab

    x = images(2, 32)
    model = nn.ModuleDict({"net": convnet(), "lab": RgbToLab()})
    target = model["lab"](x)
    return model, lambda model: F.mse_loss(model["lab"](model["net"](x).sigmoid()), target)


@case(FP16)
def critic_gradient_penalty():
    """A critic with spectral norm and a gradient penalty, which differentiates twice.

    Measured: loss 0.032%, gradient 0.062%.
    """
    norm = nn.utils.parametrizations.spectral_norm
    critic = nn.Sequential(norm(nn.Linear(16, 32)), nn.SiLU(), norm(nn.Linear(32, 1)))
    real, z = torch.randn(32, 16) + 1, torch.randn(32, 8)

    def loss_fn(model):
        fake = model["generator"](z).detach().float()
        mixed = torch.lerp(real, fake, torch.rand(32, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(model["critic"](mixed).sum(), mixed, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        return model["critic"](fake).mean() - model["critic"](real).mean() + 10 * penalty

    return {"generator": mlp(8, 16), "critic": critic}, loss_fn


@case(BF16)
def ppo_masked_actions():
    """PPO with illegal actions at -inf. It has its own block, and returns a tuple.

    Measured: loss 0.028%, gradient 0.45%.
    """
    model, x = mlp(12, 6), torch.randn(64, 12)
    illegal = torch.rand(64, 6) < 0.3
    illegal[:, 0] = False
    with torch.no_grad():
        old = distributions.Categorical(logits=model(x).masked_fill(illegal, -math.inf))
    actions, advantage = old.sample(), torch.randn(64)

    def loss_fn(model):
        with torch.autocast("cpu", dtype=BF16):
            policy = distributions.Categorical(logits=model(x).masked_fill(illegal, -math.inf))
            ratio = (policy.log_prob(actions) - old.log_prob(actions)).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            loss = -gain.mean() - 0.01 * policy.entropy().mean()
        return loss, {"logits": policy.logits, "ratio": ratio}

    return model, loss_fn


@case(FP16)
def mixture_density_far_targets():
    """A mixture density network, whose densities at the targets are far below fp16's range.

    Measured: loss 0.014%, gradient 0.044%.
    """
    x, target = torch.randn(64, 8), 10 * torch.randn(64)

    def loss_fn(model):
        logits, mean, log_std = model(x).chunk(3, -1)
        mixture = distributions.MixtureSameFamily(
            distributions.Categorical(logits=logits), distributions.Normal(mean, log_std.exp())
        )
        return -mixture.log_prob(target).mean()

    return mlp(8, 12), loss_fn
