"""TRL's side of the SFT comparison. `sft_speed.py` runs this, and it prints one JSON object."""

import argparse
import json
import tempfile
from pathlib import Path

import common  # noqa: F401  (it turns TRL's telemetry off)
from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer
from trl_peer import CPU_SETTINGS, Clock

TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
)
"""SmolLM2's own, with the marks that TRL needs to train on the assistant's tokens alone."""


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("chats", type=Path)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    args = parser.parse_args()

    chats, clock = json.loads(args.chats.read_text()), Clock()
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            output_dir=folder,
            max_steps=len(chats) // args.batch,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=args.batch // args.micro_batch,
            learning_rate=args.lr,
            lr_scheduler_type="constant",
            assistant_only_loss=True,
            train_sampling_strategy="sequential",
            **CPU_SETTINGS,
        )
        trainer = SFTTrainer(
            args.model,
            args=config,
            train_dataset=Dataset.from_list([{"messages": chat} for chat in chats]),
            processing_class=AutoTokenizer.from_pretrained(args.model, chat_template=TEMPLATE),
            callbacks=[clock],
        )
        trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    print(json.dumps({"seconds": clock.seconds, "losses": losses}))


if __name__ == "__main__":
    main()
