"""TRL's side of `preference_speed.py`. It saves its model, and prints one JSON object."""

import argparse
import json
from pathlib import Path

import common  # noqa: F401  (it turns TRL's telemetry off)
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer
from trl_peer import CPU_SETTINGS, Clock

TRAINERS = {"dpo": (DPOTrainer, DPOConfig), "reward": (RewardTrainer, RewardConfig)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("name", choices=TRAINERS)
    parser.add_argument("model")
    parser.add_argument("pairs", type=Path)
    parser.add_argument("out")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    args = parser.parse_args()

    pairs, clock = json.loads(args.pairs.read_text()), Clock()
    trainer_class, config_class = TRAINERS[args.name]
    config = config_class(
        output_dir=args.out,
        max_steps=len(pairs) // args.batch,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.batch // args.micro_batch,
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        **CPU_SETTINGS,
    )
    data = Dataset.from_list(pairs)
    trainer = trainer_class(args.model, args=config, train_dataset=data, callbacks=[clock])
    trainer.train()
    trainer.save_model()
    print(json.dumps({"seconds": clock.seconds}))


if __name__ == "__main__":
    main()
