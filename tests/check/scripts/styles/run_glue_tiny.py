"""Sequence classification with the Trainer."""

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)


def examples(n):
    for i in range(n):
        mask = (torch.arange(10) < 5 + i % 6).long()
        ids = (1 + torch.randint(20, (10,)) + 14 * (i % 2)) * mask
        yield {"input_ids": ids, "attention_mask": mask, "labels": i % 2}


def compute_metrics(p):
    return {"accuracy": float((p.predictions.argmax(-1) == p.label_ids).mean())}


def main():
    set_seed(42)
    config = BertConfig(
        vocab_size=40,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=16,
        attn_implementation="eager",
    )
    args = TrainingArguments(
        output_dir="glue_tiny_out",
        fp16=True,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        max_steps=50,
        warmup_steps=5,
        learning_rate=3e-3,
        optim="adamw_torch",
        save_strategy="no",
        logging_steps=25,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(
        model=BertForSequenceClassification(config),
        args=args,
        train_dataset=list(examples(320)),
        eval_dataset=list(examples(48)),
        compute_metrics=compute_metrics,
    )
    trainer.train()
    metrics = trainer.evaluate()
    print(f"eval_loss {metrics['eval_loss']:.4f} accuracy {metrics['eval_accuracy']:.3f}")


if __name__ == "__main__":
    main()
