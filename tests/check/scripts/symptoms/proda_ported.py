"""ProDA's stage 1, ported to AMP. Did I get it right?"""

import copy

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.cuda.amp import GradScaler, autocast

CLASSES, WIDTH = 3, 48


class Deeplab(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, WIDTH, 1), nn.ReLU())
        self.head = nn.Conv2d(WIDTH, CLASSES, 1)
        nn.init.normal_(self.backbone[0].weight, std=1.0)
        nn.init.normal_(self.head.weight, std=0.3)

    def forward(self, x):
        feat = self.backbone(x)
        return {"feat": feat, "out": self.head(feat)}


class CustomModel:
    def __init__(self):
        net = Deeplab().cuda()
        self.BaseNet = nn.DataParallel(net)
        self.BaseNet_ema = nn.DataParallel(copy.deepcopy(net))
        self.BaseOpti = torch.optim.SGD(self.BaseNet.parameters(), lr=0.005, momentum=0.9)
        self.objective_vectors = torch.zeros(CLASSES, WIDTH).cuda()
        self.scaler = GradScaler()

    def step(self, source_x, source_label, target_x):
        self.BaseOpti.zero_grad()
        with autocast():
            loss_source = F.cross_entropy(self.BaseNet(source_x)["out"], source_label)
        self.scaler.scale(loss_source).backward()

        with autocast():
            with torch.no_grad():
                ema_out = self.BaseNet_ema(target_x)
                feat = ema_out["feat"].float().permute(0, 2, 3, 1)
                distance = (feat[..., None, :] - self.objective_vectors).norm(dim=-1)
                weights = F.softmax(-distance, dim=-1).permute(0, 3, 1, 2)
                pseudo = (weights * F.softmax(ema_out["out"], dim=1)).argmax(1)
            loss_target = 0.1 * F.cross_entropy(self.BaseNet(target_x)["out"], pseudo)
        self.scaler.scale(loss_target).backward()

        scale = self.scaler.get_scale()
        self.scaler.step(self.BaseOpti)
        self.scaler.update()
        if self.scaler.get_scale() >= scale:
            self.update_objective_vectors(feat, pseudo)
            for param_q, param_k in zip(self.BaseNet.parameters(), self.BaseNet_ema.parameters()):
                param_k.data.copy_(0.99 * param_k.data.float() + 0.01 * param_q.data)
        return loss_source.item()

    def update_objective_vectors(self, feat, pseudo):
        onehot = F.one_hot(pseudo.flatten(), CLASSES).float()
        vectors = onehot.T @ feat.flatten(0, 2) / onehot.sum(0).clamp(min=1)[:, None]
        self.objective_vectors = 0.999 * self.objective_vectors + 0.001 * vectors


def scenes(shift):
    label = torch.randint(CLASSES, (4, 6, 6))
    image = 2 * F.one_hot(label, CLASSES).permute(0, 3, 1, 2) + 0.5 * torch.randn(4, 3, 6, 6)
    return (image + shift).cuda(), label.cuda()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = CustomModel()
    val_x, val_label = scenes(0.3)
    for i in range(1, 201):
        loss = model.step(*scenes(0.0), scenes(0.3)[0])
        if i % 50 == 0:
            with torch.no_grad(), autocast():
                teacher = F.cross_entropy(model.BaseNet_ema(val_x)["out"], val_label)
            print(f"Iter {i} source loss {loss:.4f} teacher's target loss {teacher.item():.4f}")
