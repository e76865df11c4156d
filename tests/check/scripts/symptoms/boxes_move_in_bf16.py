"""Train an R-CNN's box head on cached RoI features. In bf16 the boxes are pixels off."""

import torch
from torch import nn
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_iou

torch.manual_seed(0)
coder = BoxCoder((10.0, 10.0, 5.0, 5.0))


class Decoder(nn.Module):
    def forward(self, deltas, proposals):
        return coder.decode(deltas, [proposals])[:, 0]


def rois(n=64):
    corner = 600 + 650 * torch.rand(n, 2)
    truth = torch.cat([corner, corner + 16 + 16 * torch.rand(n, 2)], 1).cuda()
    proposals = truth + 2 * torch.randn_like(truth)
    return coder.encode([truth], [proposals])[0] @ mixing, proposals, truth


mixing = torch.randn(4, 16).cuda() / 2
box_head = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).cuda()
decoder = Decoder()
optimizer = torch.optim.Adam(box_head.parameters(), lr=1e-2)
for it in range(101):
    features, proposals, truth = rois()
    with torch.autocast("cuda", dtype=torch.bfloat16):
        deltas = box_head(features)
        loss = nn.functional.smooth_l1_loss(deltas, coder.encode([truth], [proposals])[0])
        boxes = decoder(deltas.detach(), proposals)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if it % 25 == 0:
        iou = box_iou(boxes.float(), truth).diag().mean()
        print(
            f"iter {it} loss {loss.item():.4f} pixels off {(boxes - truth).abs().mean():.2f} IoU {iou:.3f}"
        )
