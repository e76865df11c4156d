"""Intent classification with Accelerate."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader


class BagOfTokens(nn.Module):
    def __init__(self, vocab=60, width=32, intents=4):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, intents))

    def forward(self, input_ids, labels):
        return nn.functional.cross_entropy(self.mlp(self.embed(input_ids).mean(1)), labels)


def main():
    set_seed(1)
    accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
    rows = [
        {"input_ids": torch.randint(24, (10,)) + 12 * (i % 4), "labels": i % 4} for i in range(384)
    ]
    model = BagOfTokens()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    model, optimizer, loader = accelerator.prepare(
        model, optimizer, DataLoader(rows, batch_size=16, shuffle=True)
    )
    for epoch in range(5):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(**batch)
                accelerator.backward(loss)
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
