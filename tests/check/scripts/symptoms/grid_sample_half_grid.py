"""Self-supervised stereo on wide strips. Is grid_sample safe? The loss stalls in bf16."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
H, W = 4, 832


class Warp(nn.Module):
    def forward(self, image, disparity):
        b = len(image)
        xs = torch.arange(W, device="cuda").type_as(disparity).expand(b, H, W)
        ys = torch.linspace(-1, 1, H, device="cuda").type_as(disparity)[:, None].expand(b, H, W)
        xs = 2 * (xs + disparity[:, 0]) / (W - 1) - 1
        grid = torch.stack([xs, ys], -1)
        return F.grid_sample(image, grid, padding_mode="border", align_corners=True)


net = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.ELU(), nn.Conv2d(8, 1, 1)).cuda()
warp = Warp()
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)
for it in range(61):
    scene = F.interpolate(torch.rand(2, 1, H, 140), size=(H, W + 2), mode="bicubic").cuda()
    left, right = scene[..., 2:], scene[..., :-2]
    with torch.autocast("cuda", dtype=torch.bfloat16):
        disparity = net(torch.cat([left, right], 1))
        loss = F.l1_loss(warp(right, disparity), left)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if it % 20 == 0:
        print(
            f"iter {it} photometric {loss.item():.4f} disparity off by {(disparity.float() - 2).abs().mean():.3f}"
        )
