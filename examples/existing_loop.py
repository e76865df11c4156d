"""Find out why a loop of your own does not learn in fp16, and cure it. Needs no GPU."""

import torch
from torch import nn

import amp_zoo


class Charbonnier(nn.Module):
    """A smooth L1 penalty, whose gradient is NaN in fp16 wherever the error is 0."""

    def forward(self, error):
        return (error * error + 1e-12).sqrt().mean()  # 1e-12 is 0 in fp16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv1d(1, 16, 5), nn.ReLU(), nn.Conv1d(16, 1, 5))
        self.smoothness = Charbonnier()

    def forward(self, signal):
        output = self.net(signal)
        return (output - signal[..., 4:-4]).square().mean() + 0.1 * self.smoothness(output.diff())


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model, signal = Model().to(device), torch.randn(8, 1, 4, device=device).repeat_interleave(16, 2)

report = amp_zoo.diagnose(model, lambda model: model(signal), dtype=torch.float16)
print(report)  # names the module and the line, and an fp32 set that it has checked

optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler(device)
for step in range(101):
    with amp_zoo.autocast(model, dtype=torch.float16, keep_fp32=report.keep_fp32):
        loss = model(signal)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
