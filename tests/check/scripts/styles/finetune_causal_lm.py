"""Fine-tune a small causal language model with the Trainer."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed


def build_dataset(n=320, length=12, vocab=48):
    rows = (torch.randint(vocab, (n, 1)) + 5 * torch.arange(length)) % vocab
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    set_seed(0)
    config = LlamaConfig(
        vocab_size=48,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float16, attn_implementation="eager"
    )
    training_args = TrainingArguments(
        output_dir="causal_lm_out",
        per_device_train_batch_size=16,
        num_train_epochs=3,
        learning_rate=5e-3,
        fp16=True,
        optim="adamw_torch",
        save_strategy="no",
        logging_steps=20,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model=model, args=training_args, train_dataset=build_dataset())
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"first logged loss {losses[0]:.4f}, last {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
