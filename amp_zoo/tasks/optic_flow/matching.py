"""Two classical steps that improve a flow, with no weights: propagation and Lucas-Kanade.

Both take images' `texture`, and keep one vector for each block of 4×4 pixels. So a flow here is
(N, 2, H / 4, W / 4), and counts in blocks.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.networks.any_size import as_new_symbol
from amp_zoo.tasks.optic_flow.geometry import lands_in_frame, resize_flow, warp

BLOCK = 4

_TEXTURE_WINDOW = 9
_TEXTURE_CONTRAST = 0.06  # a typical photo's
_NOISE = 0.01  # less contrast than this is not amplified
_DISTANCES = (2, 5, 12)  # in blocks: how far a vector can travel in one step
_LARGEST_ERROR = 0.1  # of one pixel, so that an occlusion cannot outvote the rest of its block
_OWN_ADVANTAGE = 5e-4  # a block keeps its own vector, unless another is this much better
_TEMPERATURE = 5e-4
_DAMPING = 1e-4  # about the squared gradient of noise. Flatter blocks take smaller steps.


class Propagation(nn.Module):
    """Lets each block take over a neighbour's vector, if that matches the images better.

    This is PatchMatch's step. It moves the blurred edges of a coarser flow to the objects' edges.
    In half, its pixel coordinates would lose their fractions.
    """

    def forward(self, first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
        candidates = _with_neighbours(flow)  # (N, K, 2, h, w)
        count = candidates.shape[1]
        flows = F.interpolate(BLOCK * candidates.flatten(0, 1), scale_factor=BLOCK)
        warped = warp(second.repeat_interleave(count, dim=0), flows)
        differences = first - warped[:, 0].unflatten(0, (-1, count))
        errors = F.avg_pool2d(differences.abs().clamp(max=_LARGEST_ERROR), BLOCK)
        errors = (errors + local_mean(errors, 3)) / 2
        errors = torch.cat([errors[:, :1] - _OWN_ADVANTAGE, errors[:, 1:]], dim=1)
        # An argmin would let the smallest rounding error flip the choice.
        weights = torch.softmax(-errors / _TEMPERATURE, dim=1)
        return (weights[:, :, None] * candidates).sum(1)


def _with_neighbours(flow: Tensor) -> Tensor:
    """Stack each block's vector with those to its left, to its right, above it and below it."""
    (height, width), reach = flow.shape[-2:], max(_DISTANCES)
    padded = F.pad(flow, [reach] * 4, mode="replicate")
    offsets = [(0, 0), *(x for d in _DISTANCES for x in ((d, 0), (-d, 0), (0, d), (0, -d)))]
    shifted = [padded.narrow(2, reach + y, height).narrow(3, reach + x, width) for y, x in offsets]
    return torch.stack(shifted, dim=1)


class LucasKanade(nn.Module):
    """Solves for the small shift that is left between an image and the other one, warped.

    Its 2×2 determinants are near 1e-8, which is 0 in fp16.
    """

    CLUE_CHANNELS = 7

    def forward(self, first: Tensor, warped: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
        """Return the step to add to the flow, and clues to how far that can be trusted.

        Pixels where the mask `inside` is 0 do not count.
        """
        mean = F.pad((first + warped) / 2, [1] * 4, mode="replicate")
        dx = (mean[..., 1:-1, 2:] - mean[..., 1:-1, :-2]) / 2
        dy = (mean[..., 2:, 1:-1] - mean[..., :-2, 1:-1]) / 2
        dt = first - warped
        products = torch.cat([dx * dx, dy * dy, dt * dt, dx * dy, dx * dt, dy * dt], dim=1)
        moments = F.avg_pool2d(products * inside, BLOCK)
        of_block = _solve(moments, _DAMPING)
        of_window = _solve(local_mean(moments, 3), _DAMPING / 3)
        energies = (moments[:, :3] / 1e-3 + 0.01).log() / 2
        clues = torch.cat([of_block.clamp(-2, 2), of_window.clamp(-2, 2), energies], dim=1)
        return of_window / BLOCK, clues


def _solve(moments: Tensor, damping: float) -> Tensor:
    """Return the least-squares shift in pixels, from the means of the gradients' products."""
    xx, yy, _, xy, xt, yt = moments.unbind(1)
    xx, yy = xx + damping, yy + damping
    return torch.stack([yy * xt - xy * yt, xx * yt - xy * xt], dim=1) / (xx * yy - xy * xy)[:, None]


def warp_by_blocks(first: Tensor, second: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
    """Return `second` warped onto `first`, and a mask of the pixels that stay in the frame.

    The others are filled in from `first`, so that they show no motion.
    """
    flow = resize_flow(flow, first.shape[-2:])
    inside = lands_in_frame(flow)
    return first + inside * (warp(second, flow) - first), inside


def image_pyramid(images: Tensor, levels: int) -> list[Tensor]:
    """Return images whose sides are whole blocks, and then ever smaller ones of about half."""
    pyramid = [images]
    for _ in range(levels - 1):
        blocks = [(side // BLOCK + 1) // 2 for side in pyramid[-1].shape[-2:]]
        size = [BLOCK * as_new_symbol(count) for count in blocks]
        pyramid.append(F.interpolate(pyramid[-1], size, mode="bilinear"))
    return pyramid


def local_mean(maps: Tensor, side: int) -> Tensor:
    """Return the mean of each pixel's square window."""
    rows = F.avg_pool2d(maps, (1, side), 1, (0, side // 2), count_include_pad=False)
    return F.avg_pool2d(rows, (side, 1), 1, (side // 2, 0), count_include_pad=False)


def texture(images: Tensor) -> Tensor:
    """Return grey images (N, 1, H, W) of even brightness and contrast, the same in a shadow."""
    grey = images.mean(1, keepdim=True)
    detail = grey - local_mean(grey, _TEXTURE_WINDOW)
    variance = local_mean(detail * detail, _TEXTURE_WINDOW)
    return _TEXTURE_CONTRAST * detail / (variance + _NOISE**2).sqrt()
