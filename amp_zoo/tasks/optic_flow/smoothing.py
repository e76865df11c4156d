"""Horn and Schunck's step: solve for all of a flow's vectors at once, so that it stays smooth.

A plain wall says nothing of its motion, and stripes only what crosses them. Here such blocks take
the rest from their neighbours. Flows count in blocks, as in `matching`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.tasks.optic_flow import matching
from amp_zoo.tasks.optic_flow.matching import BLOCK

_SMOOTHNESS = 5e-4  # the pull of a neighbour, in the units of a squared gradient
_FLOW_EDGE = 0.05  # in pixels. A neighbour whose vector differs by more pulls less,
_EDGE_SHARPNESS = 10.0  # and so does one of another colour.
_OUTLIER = 0.01  # a pixel whose textures differ by more counts less
_DAMPING = 1e-6
_SWEEPS = 12
_MOMENTUM = 0.8


class HornSchunck(nn.Module):
    """Balances each block's match against its neighbours' vectors, with robust weights for both.

    It is the combined local-global method of Bruhn, Weickert and Schnörr. Like Lucas-Kanade's, its
    determinants are 0 in fp16.
    """

    def forward(
        self, first: Tensor, warped: Tensor, inside: Tensor, flow: Tensor, colours: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the step to add to `flow`, and clues to how far the sum can be trusted.

        `warped` is the second texture, warped by `flow`, and `colours` the first frame.
        """
        trust = inside * _robust(((first - warped) / _OUTLIER).square())
        moments = matching.block_moments(first, warped, trust)
        pixels = BLOCK * flow
        step = _solve(moments, pixels, _pulls(pixels, F.avg_pool2d(colours, BLOCK))) - pixels
        return step / BLOCK, matching.local_clues(moments, step)[1]


def _robust(squares: Tensor) -> Tensor:
    """Return the weights that turn least squares into least absolute values."""
    return (squares + 1).rsqrt()


def _neighbours(maps: Tensor) -> Tensor:
    """Stack (N, C, h, w) from the left, right, above and below: (4, N, C, h, w), 0 outside."""
    padded = F.pad(maps, [1] * 4)
    across, down = padded[..., 1:-1, :], padded[..., 1:-1]
    return torch.stack([across[..., :-2], across[..., 2:], down[..., :-2, :], down[..., 2:, :]])


def _pulls(flow: Tensor, colours: Tensor) -> Tensor:
    """Return how strongly each of a block's `_neighbours` pulls its vector: (4, N, 1, h, w)."""
    jumps = ((_neighbours(flow) - flow) / _FLOW_EDGE).square().sum(2, keepdim=True)
    edges = (_neighbours(colours) - colours).abs().mean(2, keepdim=True)
    exists = _neighbours(torch.ones_like(flow[:, :1]))
    return _SMOOTHNESS * exists * _robust(jumps) * (-_EDGE_SHARPNESS * edges).exp()


def _solve(moments: Tensor, flow: Tensor, pulls: Tensor) -> Tensor:
    """Return the flow of least energy, in pixels, by Jacobi's sweeps with momentum."""
    squares, xy = moments[:, :2] + _DAMPING, moments[:, 3:4]
    wanted = moments[:, 4:] + squares * flow + xy * flow.flip(1)
    # Each block has two equations. These are the entries of their inverse matrix.
    diagonal = squares + pulls.sum(0)
    determinant = diagonal[:, :1] * diagonal[:, 1:] - xy * xy
    own, crossed = diagonal.flip(1) / determinant, -xy / determinant
    previous = flow
    for _ in range(_SWEEPS):
        forces = wanted + (pulls * _neighbours(flow)).sum(0)
        solved = own * forces + crossed * forces.flip(1)
        flow, previous = solved + _MOMENTUM * (flow - previous), flow
    return flow
