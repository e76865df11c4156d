"""A character-level GPT on frozen, pretrained-style input features."""

import math
from contextlib import nullcontext

import torch
import torch.nn as nn
from torch.nn import functional as F

batch_size, block_size, vocab_size, n_embd = 16, 12, 24, 32
max_iters, warmup_iters, learning_rate, grad_clip = 90, 10, 1e-2, 1.0
device, dtype = "cuda", "float16"
torch.manual_seed(1337)
ptdtype = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[dtype]
ctx = nullcontext() if device == "cpu" else torch.amp.autocast(device_type=device, dtype=ptdtype)


class RMSNorm(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x):
        mean_square = torch.mean(x * x, dim=-1, keepdim=True)
        return self.weight * x * torch.rsqrt(mean_square + 1e-5)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = RMSNorm(n_embd), RMSNorm(n_embd)
        self.c_attn, self.c_proj = nn.Linear(n_embd, 3 * n_embd), nn.Linear(n_embd, n_embd)
        self.mlp = nn.Sequential(nn.Linear(n_embd, 64), nn.GELU(), nn.Linear(64, n_embd))
        self.register_buffer("bias", torch.tril(torch.ones(block_size, block_size)))

    def forward(self, x):
        q, k, v = self.c_attn(self.ln_1(x)).split(n_embd, dim=2)
        att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(n_embd))
        att = F.softmax(att.masked_fill(self.bias == 0, float("-inf")), dim=-1)
        x = x + self.c_proj(att @ v)
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        features = 200 * torch.randn(vocab_size, 16)
        self.transformer = nn.ModuleDict(
            dict(
                wte=nn.Embedding.from_pretrained(features),
                proj=nn.Linear(16, n_embd),
                h=nn.ModuleList([Block()]),
                ln_f=RMSNorm(n_embd),
            )
        )
        self.lm_head = nn.Linear(n_embd, vocab_size, bias=False)

    def forward(self, idx, targets):
        x = self.transformer.proj(self.transformer.wte(idx))
        for block in self.transformer.h:
            x = block(x)
        logits = self.lm_head(self.transformer.ln_f(x))
        return logits, F.cross_entropy(logits.view(-1, vocab_size), targets.reshape(-1))


def get_batch():
    text = (
        torch.randint(vocab_size, (batch_size, 1)) + 7 * torch.arange(block_size + 1)
    ) % vocab_size
    return text[:, :-1].to(device), text[:, 1:].to(device)


def get_lr(it):
    if it < warmup_iters:
        return learning_rate * (it + 1) / (warmup_iters + 1)
    return learning_rate * 0.5 * (1 + math.cos(math.pi * (it - warmup_iters) / max_iters))


model = GPT().to(device)
scaler = torch.cuda.amp.GradScaler(enabled=(dtype == "float16"))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], learning_rate)
iter_num = 0
while iter_num <= max_iters:
    for param_group in optimizer.param_groups:
        param_group["lr"] = get_lr(iter_num)
    with ctx:
        logits, loss = model(*get_batch())
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), grad_clip)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    if iter_num % 30 == 0:
        print(f"iter {iter_num}: loss {loss.item():.4f}")
    iter_num += 1
