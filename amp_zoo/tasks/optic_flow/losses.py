"""Self-supervised flow losses. Images are (N, 3, H, W) in [0, 1].

Each photometric term returns a map (N, 1, H, W), which `FlowLoss` averages over the visible
pixels that are at least the term's `border` away from the edge.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.errors import UserError
from amp_zoo.tasks.optic_flow import geometry
from amp_zoo.tasks.optic_flow.census import Census
from amp_zoo.tasks.optic_flow.config import LossConfig, SmoothnessConfig
from amp_zoo.tasks.optic_flow.networks.base import FlowModel


def charbonnier(x: Tensor, epsilon: float, alpha: float) -> Tensor:
    """Compute (x² + ε²)^α, a smooth form of |x|.

    In fp16 a small ε² underflows to 0, and then the gradient at x = 0 is NaN.
    """
    return (x * x + epsilon**2) ** alpha


class Charbonnier(nn.Module):
    """Computes the Charbonnier penalty of two images' difference, averaged over channels."""

    border = 0

    def __init__(self, epsilon: float, alpha: float) -> None:
        super().__init__()
        self.epsilon, self.alpha = epsilon, alpha

    def forward(self, image: Tensor, warped: Tensor) -> Tensor:
        return charbonnier(image - warped, self.epsilon, self.alpha).mean(1, keepdim=True)


class Ssim(nn.Module):
    """Computes 1 − SSIM, over a Gaussian window or, without `sigma`, a flat one.

    Its variances are differences of nearly equal numbers, which cancel in half precision.
    """

    border = 0
    window: Tensor

    def __init__(self, radius: int, sigma: float | None) -> None:
        super().__init__()
        self.radius = radius
        offsets = torch.arange(-radius, radius + 1.0)
        window = torch.exp(-(offsets**2) / (2 * sigma**2)) if sigma else torch.ones_like(offsets)
        window = torch.outer(window, window)
        self.register_buffer("window", window / window.sum(), persistent=False)

    def forward(self, image: Tensor, warped: Tensor) -> Tensor:
        moments = torch.cat([image, warped, image * image + warped * warped, image * warped], dim=1)
        mean_a, mean_b, squares, product = self._blur(moments).chunk(4, dim=1)
        mean_product, mean_squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
        luminance = (2 * mean_product + 1e-4) / (mean_squares + 1e-4)
        structure = (2 * (product - mean_product) + 9e-4) / (squares - mean_squares + 9e-4)
        return 1 - (luminance * structure).mean(1, keepdim=True)

    def _blur(self, x: Tensor) -> Tensor:
        """Return the weighted mean of each pixel's window.

        All maps become channels of one image, blurred in one pass, as depthwise kernels prefer.
        """
        if self.radius == 1 and torch.compiler.is_compiling():
            return _FusableBlur.apply(x, self.window)
        maps = F.pad(x.flatten(0, 1), [self.radius] * 4, mode="replicate")
        window = self.window.expand(len(maps), 1, -1, -1)
        return F.conv2d(maps, window, groups=len(maps)).view(x.shape)


class _FusableBlur(torch.autograd.Function):
    """Blurs over 3×3 as a sum of shifts, which torch.compile fuses with the rest of SSIM.

    With the edge repeated, a symmetric 3×3 blur is its own transpose, so backward blurs too.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, window: Tensor) -> Tensor:
        ctx.save_for_backward(window)
        return _sum_of_shifts(maps, window)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _sum_of_shifts(gradients[0], ctx.saved_tensors[0]), None


def _sum_of_shifts(maps: Tensor, window: Tensor) -> Tensor:
    total = torch.zeros_like(maps)
    shifts = geometry.neighbours(maps, 1, repeat_edge=True)
    for weight, shifted in zip(window.flatten(), shifts, strict=True):
        total = total + weight * shifted
    return total


class Smoothness(nn.Module):
    """Penalises the flow's first or second derivative, less so across the image's edges."""

    def __init__(self, config: SmoothnessConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, flow: Tensor, image: Tensor) -> Tensor:
        config, means = self.config, []
        for dim in (-1, -2):
            length = flow.shape[dim] - config.order
            if length < 1:  # a coarse output can be too narrow to have a derivative
                continue
            edges = image.narrow(dim, config.order, length) - image.narrow(dim, 0, length)
            weight = torch.exp(-config.edge_sharpness * edges.abs().mean(1, keepdim=True))
            penalty = charbonnier(flow.diff(config.order, dim), config.epsilon, config.alpha)
            means.append((weight * penalty).mean())
        return sum(means, start=flow.new_zeros(())) / 2


class FlowLoss(nn.Module):
    """Computes all weighted terms, summed over the network's outputs. It never sees true flow."""

    def __init__(self, config: LossConfig, model: FlowModel) -> None:
        super().__init__()
        self.config = config
        self.scales = config.scales or model.photometric_scales
        self.smoothness_scales = config.smoothness.scales or model.smoothness_scales
        for key, scales in (("scales", self.scales), ("smoothness.scales", self.smoothness_scales)):
            if len(scales) > model.output_count:
                raise UserError(
                    f"task.loss.{key} has {len(scales)} weights for {model.output_count} flows."
                )
        terms = {
            "charbonnier": Charbonnier(config.charbonnier.epsilon, config.charbonnier.alpha),
            "ssim": Ssim(config.ssim.radius, config.ssim.sigma),
            "census": Census(config.census.radius, config.census.robust),
        }
        self.weights = {name: getattr(config, name).weight for name in terms}
        self.warp = geometry.Warp()
        self.photometric = nn.ModuleDict({k: term for k, term in terms.items() if self.weights[k]})
        self.smoothness = Smoothness(config.smoothness)

    @property
    def needs_reverse_flow(self) -> bool:
        """Whether the network must run in both directions, to find occlusions."""
        return self.config.occlusion.method != "none"

    def forward(
        self,
        flows: Sequence[Tensor],
        first: Tensor,
        second: Tensor,
        mask_occluded: Tensor,
        is_late: bool = False,
    ) -> dict[str, Tensor]:
        """Return the named terms for `flows`, which lead from `first` to `second`, finest first.

        With `needs_reverse_flow`, the second half of the batch is the first half reversed, and the
        boolean scalar `mask_occluded` says whether occluded pixels are left out. `is_late` says
        whether training has passed `census_from`.
        """
        config = self.config
        visible = self._visibility(flows[0].detach(), mask_occluded, is_late)
        photometric = {
            name: term
            for name, term in self.photometric.items()
            if config.census_from is None or (name == "census") == is_late
        }
        terms: dict[str, list[Tensor]] = defaultdict(list)
        for flow, scale_weight in zip(flows, self.scales, strict=False):
            if scale_weight:
                image = _pool_to(first, flow)
                warped = self.warp(_pool_to(second, flow), flow)
                mask = _pool_to(visible, flow)
                for name, term in photometric.items():
                    mean = _masked_mean(term(image, warped), mask, cast(int, term.border))
                    terms[name].append(self.weights[name] * scale_weight * mean)
        for flow, scale_weight in zip(flows, self.smoothness_scales, strict=False):
            if weight := config.smoothness.weight * scale_weight:
                terms["smoothness"].append(weight * self.smoothness(flow, _pool_to(first, flow)))
        return {name: torch.stack(values).sum() for name, values in terms.items()}

    def _visibility(self, flow: Tensor, mask_occluded: Tensor, is_late: bool) -> Tensor:
        """Return each pixel's weight (N, 1, H, W) in the photometric terms."""
        if not self.needs_reverse_flow:
            return torch.ones_like(flow[:, :1])
        reverse = flow.roll(len(flow) // 2, dims=0)  # swaps the halves of the batch
        if is_late:
            unoccluded = geometry.forward_backward_visibility(flow, reverse)
        else:
            unoccluded = self.unoccluded(flow, reverse)
        return geometry.lands_in_frame(flow) * unoccluded.where(mask_occluded, 1)

    def unoccluded(self, flow: Tensor, reverse: Tensor) -> Tensor:
        """Return a map (N, 1, H, W): 1 where the next frame shows the pixel too, 0 where not."""
        config = self.config.occlusion
        if config.method != "range_map":
            return geometry.forward_backward_visibility(flow, reverse)
        visibility = geometry.range_map_visibility(reverse)
        return visibility if config.threshold is None else (visibility >= config.threshold).to(flow)


def _pool_to(image: Tensor, flow: Tensor) -> Tensor:
    """Average-pool an image to the flow's resolution."""
    size = flow.shape[-2:]
    return image if image.shape[-2:] == size else F.adaptive_avg_pool2d(image, (size[0], size[1]))


def _masked_mean(values: Tensor, mask: Tensor, border: int) -> Tensor:
    """Return the mean weighted by `mask`, without `border` pixels at each edge."""
    if border:
        values, mask = (x[..., border:-border, border:-border] for x in (values, mask))
    return (values * mask).sum() / (mask.sum() + 1e-6)
