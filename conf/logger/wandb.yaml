# Also Weights & Biases. WANDB_MODE=offline needs no account.
name: wandb
