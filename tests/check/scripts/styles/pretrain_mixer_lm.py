"""Pretrain a gated-convolution language model."""

import math
import time

import torch
import torch.nn as nn
from torch.nn import functional as F

vocab_size, block_size, n_embd = 32, 16, 32
gradient_accumulation_steps, max_iters, learning_rate = 3, 60, 1e-2
device, dtype = "cuda", "bfloat16"
torch.manual_seed(1337)
torch.backends.cuda.matmul.allow_tf32 = True
ctx = torch.amp.autocast(device_type="cuda", dtype=getattr(torch, dtype))


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(vocab_size, n_embd)
        self.mix = nn.Conv1d(n_embd, 2 * n_embd, 3)
        self.ln_f = nn.LayerNorm(n_embd)
        self.lm_head = nn.Linear(n_embd, vocab_size, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets):
        x = self.wte(idx)
        x = x + F.glu(self.mix(F.pad(x.transpose(1, 2), (2, 0))), dim=1).transpose(1, 2)
        return F.cross_entropy(self.lm_head(self.ln_f(x)).flatten(0, 1), targets.flatten())


def get_batch():
    stride = torch.randint(1, 3, (8, 1))
    text = (torch.randint(vocab_size, (8, 1)) + stride * torch.arange(block_size + 1)) % vocab_size
    text = text.pin_memory().to(device, non_blocking=True)
    return text[:, :-1], text[:, 1:]


@torch.no_grad()
def estimate_loss(eval_iters=4):
    model.eval()
    losses = torch.zeros(eval_iters)
    with ctx:
        for k in range(eval_iters):
            losses[k] = model(*get_batch()).item()
    model.train()
    return losses.mean()


model = LM().to(device)
scaler = torch.cuda.amp.GradScaler(enabled=(dtype == "float16"))
optimizer = torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.95))
t0 = time.time()
for iter_num in range(max_iters + 1):
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * min(
            iter_num / 5, 0.55 + 0.45 * math.cos(math.pi * iter_num / max_iters)
        )
    if iter_num % 20 == 0:
        torch.cuda.synchronize()
        print(f"step {iter_num}: val loss {estimate_loss():.4f}, {time.time() - t0:.1f}s")
    for micro_step in range(gradient_accumulation_steps):
        with ctx:
            loss = model(*get_batch()) / gradient_accumulation_steps
        scaler.scale(loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
