"""Sharpness-aware minimisation, with a closure."""

import torch
from torch import nn


class SAM:
    def __init__(self, base_optimizer, scaler, rho=0.05):
        self.base_optimizer, self.scaler, self.rho = base_optimizer, scaler, rho
        self.params = [p for group in base_optimizer.param_groups for p in group["params"]]

    def step(self, closure):
        loss = closure()
        norm = torch.stack([p.grad.norm() for p in self.params]).norm()
        if torch.isfinite(norm):
            with torch.no_grad():
                saved = [p.clone() for p in self.params]
                for p in self.params:
                    p.add_(p.grad * (self.rho / (norm + 1e-12)))
            closure()
            with torch.no_grad():
                for p, old in zip(self.params, saved):
                    p.copy_(old)
        self.scaler.step(self.base_optimizer)
        self.scaler.update()
        return loss


def main():
    torch.manual_seed(0)
    centres = torch.randn(6, 20).cuda()
    model = nn.Sequential(nn.Linear(20, 48), nn.ReLU(), nn.Linear(48, 6)).cuda()
    scaler = torch.cuda.amp.GradScaler()
    optimizer = SAM(torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), scaler)
    for step in range(81):
        targets = torch.randint(6, (48,)).cuda()
        inputs = centres[targets] + torch.randn(48, 20).cuda()

        def closure():
            model.zero_grad()
            with torch.cuda.amp.autocast():
                loss = nn.functional.cross_entropy(model(inputs), targets)
            scaler.scale(loss).backward()
            return loss

        loss = optimizer.step(closure)
        if step % 20 == 0:
            print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
