"""Self-supervised optic flow. With AMP the loss is finite but never goes down."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class FlowNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(2, 16, 5, 2, 2)
        self.conv2 = nn.Conv2d(16, 16, 3, 1, 1)
        self.predict_flow = nn.Conv2d(16, 2, 3, 1, 1)

    def forward(self, frame1, frame2):
        x = F.leaky_relu(self.conv1(torch.cat([frame1, frame2], 1)), 0.1)
        return F.interpolate(
            self.predict_flow(F.leaky_relu(self.conv2(x), 0.1)), scale_factor=2, mode="bilinear"
        ).to(x.dtype)


class Warp(nn.Module):
    def forward(self, image, flow):
        h, w = image.shape[2:]
        ys, xs = torch.meshgrid(torch.arange(h).cuda(), torch.arange(w).cuda(), indexing="ij")
        x, y = xs.float() + flow[:, 0], ys.float() + flow[:, 1]
        grid = torch.stack([2 * x / (w - 1) - 1, 2 * y / (h - 1) - 1], -1)
        return F.grid_sample(image, grid, padding_mode="border", align_corners=True)


class FlowLoss(nn.Module):
    def charbonnier(self, x, alpha=0.4, eps=1e-7):
        return torch.pow(x * x + eps * eps, alpha).mean()

    def forward(self, warped, frame1, flow):
        photometric = self.charbonnier(warped - frame1)
        smooth_x = self.charbonnier(flow[..., 1:] - flow[..., :-1])
        smooth_y = self.charbonnier(flow[..., 1:, :] - flow[..., :-1, :])
        return photometric + 0.05 * (smooth_x + smooth_y)


torch.manual_seed(0)
net, warp, criterion = FlowNet().cuda(), Warp().cuda(), FlowLoss().cuda()
optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
scaler = torch.cuda.amp.GradScaler()

for it in range(61):
    scene = F.interpolate(torch.rand(4, 1, 6, 6), size=(24, 26), mode="bicubic").cuda()
    frame1, frame2 = scene[..., 2:], scene[..., :-2]
    optimizer.zero_grad()
    with torch.cuda.amp.autocast():
        flow = net(frame1, frame2)
        loss = criterion(warp(frame2, flow), frame1, flow)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if it % 20 == 0:
        print(f"iter {it} loss {loss.item():.4f} scale {scaler.get_scale():g}")
