"""Keypoint R-CNN. All the losses are float32, so is autocast doing anything?"""

import torch
from torch import nn
from torchvision.models.detection import KeypointRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

torch.manual_seed(2)
backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU())
backbone.out_channels = 16
model = KeypointRCNN(
    backbone,
    min_size=48,
    max_size=48,
    rpn_anchor_generator=AnchorGenerator(((16, 24),), ((1.0,),)),
    rpn_post_nms_top_n_train=16,
    box_batch_size_per_image=16,
    box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
    box_head=TwoMLPHead(16 * 9, 32),
    box_predictor=FastRCNNPredictor(32, 2),
    keypoint_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
    keypoint_head=KeypointRCNNHeads(16, (16,)),
    keypoint_predictor=KeypointRCNNPredictor(16, 2),
).cuda()


def sample():
    x, y = torch.randint(2, 24, (2,)).tolist()
    image = 0.2 * torch.rand(3, 48, 48)
    image[:, y : y + 20, x : x + 20] += 0.7
    target = {
        "boxes": torch.tensor([[x, y, x + 20, y + 20]]).float(),
        "labels": torch.tensor([1]),
        "keypoints": torch.tensor([[[x + 4, y + 4, 1], [x + 15, y + 15, 1]]]).float(),
    }
    return image.cuda(), {k: v.cuda() for k, v in target.items()}


optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
scaler = torch.cuda.amp.GradScaler()
model.train()
for it in range(41):
    images, targets = zip(sample(), sample())
    with torch.cuda.amp.autocast():
        loss_dict = model(list(images), list(targets))
        losses = sum(loss for loss in loss_dict.values())
    optimizer.zero_grad()
    scaler.scale(losses).backward()
    scaler.step(optimizer)
    scaler.update()
    if it % 10 == 0:
        print(f"iter {it} loss {losses.item():.4f}", {v.dtype for v in loss_dict.values()})
