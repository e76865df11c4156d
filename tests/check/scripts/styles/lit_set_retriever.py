"""Classify bags of events, with a curriculum on the size of the bags."""

import pytorch_lightning as pl
import torch
from torch import nn


class MaskedMean(nn.Module):
    def forward(self, events, mask):
        total = torch.bmm(mask.unsqueeze(1), events).squeeze(1)
        return total / mask.sum(1, keepdim=True)


class Bags(torch.utils.data.IterableDataset):
    def __init__(self):
        self.kinds = 20 + 100 * torch.rand(4, 6)

    def __iter__(self):
        for size in [16] * 20 + [128] * 20 + [1536] * 30:
            labels = torch.randint(4, (8,))
            events = self.kinds[labels, None] + 30 * torch.randn(8, size, 6)
            yield events, (torch.rand(8, size) < 0.9).float(), labels


class BagClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(6, 16)
        self.pool = MaskedMean()
        self.classifier = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 4))

    def training_step(self, batch, batch_idx):
        events, mask, labels = batch
        pooled = self.pool(self.embed(events), mask)
        loss = nn.functional.cross_entropy(self.classifier(pooled), labels)
        if batch_idx % 10 == 9:
            self.print(f"step {batch_idx + 1} bag size {mask.shape[1]} loss {loss.item():.4f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


if __name__ == "__main__":
    pl.seed_everything(0)
    trainer = pl.Trainer(
        precision="16-mixed",
        max_epochs=1,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(BagClassifier(), torch.utils.data.DataLoader(Bags(), batch_size=None))
