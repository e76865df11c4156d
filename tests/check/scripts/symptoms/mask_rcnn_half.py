"""Mask R-CNN in half precision. The loss is NaN from the second iteration."""

import torch
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

torch.manual_seed(0)
backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU())
backbone.out_channels = 16
model = MaskRCNN(
    backbone,
    min_size=48,
    max_size=48,
    rpn_anchor_generator=AnchorGenerator(((16, 24),), ((1.0,),)),
    rpn_post_nms_top_n_train=16,
    box_batch_size_per_image=16,
    box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
    box_head=TwoMLPHead(16 * 9, 32),
    box_predictor=FastRCNNPredictor(32, 2),
    mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
    mask_head=MaskRCNNHeads(16, (16,), 1),
    mask_predictor=MaskRCNNPredictor(16, 8, 2),
)
model.cuda()
model.half()


def sample():
    x, y = torch.randint(2, 24, (2,)).tolist()
    mask = torch.zeros(1, 48, 48, dtype=torch.uint8)
    mask[:, y : y + 20, x : x + 20] = 1
    image = 0.2 * torch.rand(3, 48, 48) + 0.7 * mask
    boxes = torch.tensor([[x, y, x + 20, y + 20]]).half()
    target = {"boxes": boxes, "labels": torch.tensor([1]), "masks": mask}
    return image.cuda().half(), {k: v.cuda() for k, v in target.items()}


optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
model.train()
for it in range(31):
    images, targets = zip(sample(), sample())
    loss_dict = model(list(images), list(targets))
    losses = sum(loss for loss in loss_dict.values())
    optimizer.zero_grad()
    losses.backward()
    optimizer.step()
    if it < 2 or it % 10 == 0:
        print(f"iter {it} loss {losses.item():.4f}")
