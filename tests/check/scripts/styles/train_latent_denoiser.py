"""Train a denoiser on the latents of a frozen encoder, with Accelerate."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn


def main():
    torch.manual_seed(0)
    accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=3)
    weight_dtype = torch.float16 if accelerator.mixed_precision == "fp16" else torch.float32
    vae = nn.Conv2d(3, 4, 2, 2).requires_grad_(False)
    vae.to(accelerator.device, dtype=weight_dtype)
    unet = nn.Sequential(
        nn.Conv2d(4, 16, 3, padding=1),
        nn.GroupNorm(4, 16),
        nn.SiLU(),
        nn.Conv2d(16, 4, 3, padding=1),
    )
    images = F.interpolate(torch.randn(320, 3, 2, 2), size=12, mode="bilinear")
    loader = torch.utils.data.DataLoader(images, batch_size=8, shuffle=True)
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-2)
    lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: min(1, (s + 1) / 10))
    unet, optimizer, loader, lr_scheduler = accelerator.prepare(
        unet, optimizer, loader, lr_scheduler
    )
    for epoch in range(4):
        for pixel_values in loader:
            with accelerator.accumulate(unet):
                latents = vae(pixel_values.to(weight_dtype))
                noise = torch.randn_like(latents)
                loss = F.mse_loss(unet(latents + 0.5 * noise).float(), noise.float())
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(unet.parameters(), 1.0)
                optimizer.step()
                lr_scheduler.step()
                optimizer.zero_grad()
        accelerator.print(f"epoch {epoch} step_loss {loss.item():.4f}")
    accelerator.save(accelerator.unwrap_model(unet).state_dict(), "latent_denoiser.bin")


if __name__ == "__main__":
    main()
