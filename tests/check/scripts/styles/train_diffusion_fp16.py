"""A denoising diffusion model, with fp16 weights and fp32 master parameters."""

import torch as th
from torch import nn


class MixedPrecisionTrainer:
    def __init__(self, model, initial_lg_loss_scale=20.0, fp16_scale_growth=1e-3):
        self.master_params = [nn.Parameter(p.detach().clone()) for p in model.parameters()]
        self.model = model.half()
        self.lg_loss_scale, self.growth = initial_lg_loss_scale, fp16_scale_growth

    def backward(self, loss):
        self.model.zero_grad()
        (loss * 2**self.lg_loss_scale).backward()

    def optimize(self, opt):
        for master, p in zip(self.master_params, self.model.parameters()):
            master.grad = p.grad.float() / 2**self.lg_loss_scale
        norm = nn.utils.clip_grad_norm_(self.master_params, 1.0)
        if not th.isfinite(norm):
            self.lg_loss_scale -= 1
            return False
        opt.step()
        for master, p in zip(self.master_params, self.model.parameters()):
            p.detach().copy_(master)
        self.lg_loss_scale += self.growth
        return True


def main():
    th.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(3, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 2)
    ).cuda()
    mp_trainer = MixedPrecisionTrainer(model)
    opt = th.optim.AdamW(mp_trainer.master_params, lr=5e-3)
    ema_params = [p.detach().clone() for p in mp_trainer.master_params]
    for step in range(121):
        x_start = th.randn(128, 2, device="cuda") * 0.1 + 1
        t, noise = th.rand(128, 1, device="cuda") * 0.8 + 0.1, th.randn_like(x_start)
        x_t = (1 - t).sqrt() * x_start + t.sqrt() * noise
        loss = (model(th.cat([x_t, t], 1).half()).float() - noise).square().mean()
        mp_trainer.backward(loss)
        if mp_trainer.optimize(opt):
            for targ, src in zip(ema_params, mp_trainer.master_params):
                targ.mul_(0.99).add_(src.detach(), alpha=0.01)
        if step % 40 == 0:
            print(
                f"step {step} | mse {loss.item():.4f} | lg_loss_scale {mp_trainer.lg_loss_scale:.2f}"
            )
    th.save(ema_params, "ema_0.99.pt")


if __name__ == "__main__":
    main()
