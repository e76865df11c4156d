"""torchvision's RAFT-small (Teed and Deng, 2020)."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.optical_flow import Raft_Small_Weights, raft_small
from torchvision.models.optical_flow.raft import CorrBlock

from amp_zoo.networks.weights import find_weights
from amp_zoo.tasks.optic_flow.config import RaftSmallConfig
from amp_zoo.tasks.optic_flow.geometry import resize_flow
from amp_zoo.tasks.optic_flow.networks.base import FlowModel, fit_to_stride, split_pairs


class CorrelationPyramid(CorrBlock):
    """RAFT's correlation pyramid, built inside `forward` so that `keep_fp32` applies to it."""

    def build_pyramid(self, first: Tensor, second: Tensor) -> None:
        self(first, second)

    def forward(self, first: Tensor, second: Tensor) -> None:
        super().build_pyramid(first, second)

    def index_pyramid(self, centroids_coords: Tensor) -> Tensor:
        """Look up a square of correlations around each point (N, 2, H, W), at every level.

        Each of the N × H × W pixels is one item of `grid_sample`'s batch. torchvision samples with
        `align_corners=True`, which torch hands to cuDNN, and cuDNN refuses 65,536 items or more.
        The same points, given for `align_corners=False`, go to torch's own kernel.
        """
        batch_size, _, height, width = centroids_coords.shape
        x, y = centroids_coords.transpose(0, 1).reshape(2, -1, 1, 1)
        offsets = torch.arange(-self.radius, self.radius + 1, device=x.device)
        squares = []
        for level, volume in enumerate(self.corr_pyramid):
            # In RAFT's order of channels, x changes slowest.
            grid_x = (2 * (x / 2**level + offsets[:, None]) + 1) / volume.shape[-1] - 1
            grid_y = (2 * (y / 2**level + offsets) + 1) / volume.shape[-2] - 1
            grid = torch.stack(torch.broadcast_tensors(grid_x, grid_y), dim=-1)
            square = F.grid_sample(volume, grid, align_corners=False)
            squares.append(square.view(batch_size, height, width, -1))
        return torch.cat(squares, dim=-1).permute(0, 3, 1, 2).contiguous()


class RaftSmall(FlowModel):
    """Refines a flow in iterations, and returns each one's flow at full size, the last first."""

    encoder_names = ("raft.feature_encoder", "raft.context_encoder")

    def __init__(self, config: RaftSmallConfig) -> None:
        super().__init__()
        self.config, self.output_count = config, config.iterations
        self.photometric_scales = self.smoothness_scales = [
            0.8**age for age in range(config.iterations)
        ]
        self.raft = raft_small(corr_block=CorrelationPyramid(num_levels=4, radius=3))

    def forward(self, frames: Tensor, both_ways: bool) -> list[Tensor]:
        first, second = split_pairs(2 * fit_to_stride(frames, 8, smallest=128) - 1, both_ways)
        flows = self.raft(first.contiguous(), second.contiguous(), self.config.iterations)
        self.raft.corr_block.corr_pyramid = []  # or it would stay in memory through the next step
        return [resize_flow(flow, frames.shape[-2:]) for flow in reversed(flows)]

    def load_pretrained(self) -> Mapping[str, str]:
        key = "task.model.raft_small.weights"
        weights = find_weights(self.config.weights, key, Raft_Small_Weights.DEFAULT.url)
        weights.load_into(self.raft, key)
        return {"raft_small": weights.source}
