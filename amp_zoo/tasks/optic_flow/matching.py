"""Two classical steps that improve a flow, with no weights: propagation and Lucas-Kanade.

Both take images' `texture`, and keep one vector for each block of 4×4 pixels. So a flow here is
(N, 2, H / 4, W / 4), and counts in blocks.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.networks.any_size import as_new_symbol
from amp_zoo.tasks.optic_flow.geometry import destinations, lands_in_frame, resize_flow, warp

BLOCK = 4

_TEXTURE_WINDOW = 9
_TEXTURE_CONTRAST = 0.06  # a typical photo's
_NOISE = 0.01  # less contrast than this is not amplified
_SOFTENING = 0.6  # how far a pixel moves toward the mean of its 3×3 neighbours
_SOFTENED_NOISE = 0.004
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

    pixels: Tensor

    def __init__(self, is_sparse: bool = False) -> None:
        """With `is_sparse`, it compares only the black pixels of a chessboard in each block."""
        super().__init__()
        pixels = [n for n in range(BLOCK**2) if sum(divmod(n, BLOCK)) % 2 or not is_sparse]
        self.register_buffer("pixels", torch.tensor(pixels), persistent=False)

    def forward(self, first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
        candidates = _with_neighbours(flow)  # (N, K, 2, h, w)
        own = F.pixel_unshuffle(first, BLOCK).index_select(1, self.pixels)
        differences = _sample_blocks(second, candidates, self.pixels) - own[:, :, None]
        errors = differences.abs().clamp(max=_LARGEST_ERROR).mean(1)
        errors = (errors + local_mean(errors, 3)) / 2
        errors = torch.cat([errors[:, :1] - _OWN_ADVANTAGE, errors[:, 1:]], dim=1)
        # An argmin would let the smallest rounding error flip the choice.
        weights = torch.softmax(-errors / _TEMPERATURE, dim=1)
        return (weights[:, :, None] * candidates).sum(1)


def _sample_blocks(image: Tensor, flows: Tensor, pixels: Tensor) -> Tensor:
    """Return the values (N, P, K, h, w) where each of K flows takes P pixels of each block."""
    (count, _, rows, columns), half_pixel = flows.shape[1:], 0.5
    x, y = destinations(flows.flatten(0, 1).nan_to_num())  # a NaN may crash grid_sample
    # In grid_sample's units, where the image spans -1 to 1.
    corners = torch.stack([2 * x / columns - 1, 2 * y / rows - 1], dim=-1)
    across, down = (pixels % BLOCK + half_pixel) / columns, (pixels // BLOCK + half_pixel) / rows
    offsets = (2 / BLOCK * torch.stack([across, down], dim=-1)).to(corners.dtype)
    # With x and y last, adding them one by one would be slow.
    grid = corners.reshape(-1, 1, count * rows, 2 * columns) + offsets.repeat(1, columns)[:, None]
    grid = grid.flatten(1, 2).unflatten(2, (columns, 2))
    values = F.grid_sample(image, grid, padding_mode="border", align_corners=False)
    return values[:, 0].unflatten(1, (len(pixels), count, rows))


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
        step, clues = local_clues(block_moments(first, warped, inside), 0.0)
        return step / BLOCK, clues


def block_moments(first: Tensor, warped: Tensor, weights: Tensor) -> Tensor:
    """Return each block's weighted means of xx, yy, tt, xy, xt and yt: products of gradients."""
    mean = F.pad((first + warped) / 2, [1] * 4, mode="replicate")
    dx = (mean[..., 1:-1, 2:] - mean[..., 1:-1, :-2]) / 2
    dy = (mean[..., 2:, 1:-1] - mean[..., :-2, 1:-1]) / 2
    dt = first - warped
    pairs = (dx, dx), (dy, dy), (dt, dt), (dx, dy), (dx, dt), (dy, dt)
    return torch.cat([F.avg_pool2d(a * b * weights, BLOCK) for a, b in pairs], dim=1)


def local_clues(moments: Tensor, taken: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return the shift in pixels that suits a window of 3×3 blocks, and clues for a network.

    They are the block's and the window's shift, less the one `taken`, and the gradients' sizes.
    """
    of_block = _solve(moments, _DAMPING)
    of_window = _solve(local_mean(moments, 3), _DAMPING / 3)
    energies = (moments[:, :3] / 1e-3 + 0.01).log() / 2
    shifts = [(shift - taken).clamp(-2, 2) for shift in (of_block, of_window)]
    return of_window, torch.cat([*shifts, energies], dim=1)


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


def image_pyramid(images: Tensor, levels: int, blurs: bool = False) -> list[Tensor]:
    """Return images whose sides are whole blocks, and then ever smaller ones of about half.

    Unless it `blurs` each before it is halved, a fine pattern such as a row of windows turns into
    a coarse one that moves the wrong way.
    """
    pyramid = [images]
    for _ in range(levels - 1):
        blocks = [(side // BLOCK + 1) // 2 for side in pyramid[-1].shape[-2:]]
        size = [BLOCK * as_new_symbol(count) for count in blocks]
        image = _window_mean(_window_mean(pyramid[-1], 1), 1) if blurs else pyramid[-1]
        pyramid.append(F.interpolate(image, size, mode="bilinear"))
    return pyramid


def _window_mean(maps: Tensor, spacing: int) -> Tensor:
    """Return the mean of 3×3 pixels that are `spacing` apart, with the border repeated."""
    maps = F.pad(maps, [spacing] * 4, mode="replicate")
    for dim in (-1, -2):
        length = maps.shape[dim] - 2 * spacing
        before, middle, after = (maps.narrow(dim, n * spacing, length) for n in range(3))
        maps = before + middle + after
    return maps / 9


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


def faint_texture(images: Tensor, level: int) -> Tensor:
    """Return a `texture` that also shows the faint grain and shading of a plain surface.

    Each halving of the images halves their noise, so a higher `level` amplifies fainter detail.
    """
    grey = images.mean(1, keepdim=True)
    grey = grey.lerp(_window_mean(grey, 1), _SOFTENING)
    detail = grey - _window_mean(_window_mean(grey, 1), 3)
    variance = _window_mean(_window_mean(detail * detail, 1), 3)
    return _TEXTURE_CONTRAST * detail * (variance + (_SOFTENED_NOISE / 2**level) ** 2).rsqrt()
