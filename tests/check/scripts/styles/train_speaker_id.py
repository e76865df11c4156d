"""Speaker identification from filterbank frames."""

import logging
import sys

import torch
import torch.nn as nn

logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
log = logging.getLogger("speaker")


class CFG:
    speakers = 8
    mels = 20
    accum_iter = 4
    iterations = 240
    lr = 3e-3


class Solver:
    def __init__(self):
        self.net = nn.Sequential(
            nn.Conv1d(CFG.mels, 24, 3),
            nn.ReLU(),
            nn.AdaptiveAvgPool1d(1),
            nn.Flatten(),
            nn.Linear(24, CFG.speakers),
        ).to("cuda")
        self.opt = torch.optim.Adam(self.net.parameters(), CFG.lr)
        self.grad_scaler = torch.amp.GradScaler("cuda")
        self.voices = torch.randn(CFG.speakers, CFG.mels, 1)

    def batch(self):
        who = torch.randint(CFG.speakers, (8,))
        return (self.voices[who] + torch.randn(8, CFG.mels, 16)).to("cuda"), who.to("cuda")

    def fit(self):
        for it in range(1, CFG.iterations + 1):
            frames, who = self.batch()
            with torch.amp.autocast("cuda"):
                loss = nn.functional.cross_entropy(self.net(frames), who)
            self.grad_scaler.scale(loss / CFG.accum_iter).backward()
            if it % CFG.accum_iter == 0:
                self.grad_scaler.step(self.opt)
                self.opt.zero_grad()
            self.grad_scaler.update()
            if it % 60 == 0:
                log.info("iter %d | loss %.4f", it, loss.item())


if __name__ == "__main__":
    torch.manual_seed(3)
    Solver().fit()
