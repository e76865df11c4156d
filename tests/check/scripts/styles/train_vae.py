"""A variational autoencoder."""

import torch
from torch import nn, optim
from torch.cuda.amp import GradScaler, autocast
from torch.nn import functional as F


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(36, 48), nn.Linear(48, 8)
        self.fc3, self.fc4 = nn.Linear(4, 48), nn.Linear(48, 36)

    def forward(self, x):
        mu, logvar = self.fc2(F.relu(self.fc1(x))).chunk(2, dim=1)
        z = mu + torch.randn_like(mu) * torch.exp(0.5 * logvar)
        return self.fc4(F.relu(self.fc3(z))), mu, logvar


def loss_function(logits, x, mu, logvar):
    bce = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
    kld = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
    return (bce + kld) / len(x)


@autocast()
def fit(model, data, epochs):
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    scaler = GradScaler(init_scale=2.0**10)
    for epoch in range(1, epochs + 1):
        train_loss = 0
        for x in data.split(32):
            optimizer.zero_grad()
            logits, mu, logvar = model(x)
            loss = loss_function(logits, x, mu, logvar)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            train_loss += loss.item() * len(x)
        print("====> Epoch: {} Average loss: {:.4f}".format(epoch, train_loss / len(data)))


if __name__ == "__main__":
    torch.manual_seed(1)
    glyphs = (torch.rand(5, 36) > 0.5).float()
    fit(VAE().cuda(), glyphs[torch.randint(5, (512,))].cuda(), epochs=6)
