"""Two heads, two losses. Must each be scaled? The regression head does not learn."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
trunk = nn.Sequential(nn.Linear(10, 32), nn.ReLU()).cuda()
classifier, regressor = nn.Linear(32, 2).cuda(), nn.Linear(32, 1).cuda()
params = [*trunk.parameters(), *classifier.parameters(), *regressor.parameters()]
optimizer = torch.optim.SGD(params, lr=0.03, momentum=0.9)
scaler = torch.cuda.amp.GradScaler()

for it in range(101):
    x = torch.randn(64, 10).cuda()
    optimizer.zero_grad()
    with torch.cuda.amp.autocast():
        features = trunk(x)
        loss_cls = F.cross_entropy(classifier(features), (x[:, 0] > 0).long())
        loss_reg = F.mse_loss(regressor(features), x[:, 1:2] - x[:, 2:3])
    scaler.scale(loss_cls).backward(retain_graph=True)
    loss_reg.backward()
    scaler.step(optimizer)
    scaler.update()
    if it % 25 == 0:
        print(f"iter {it} cls {loss_cls.item():.4f} reg {loss_reg.item():.4f}")
