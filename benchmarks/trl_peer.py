"""TRL's side of the speed comparison: GRPOTrainer steps over a given list of prompts, timed.

`speed.py` runs this in a process of its own. It prints one JSON object.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import common  # noqa: F401  (it turns TRL's telemetry off)
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from etude.envs.calculator import calculate

GROUP = 8
EPISODES = 32
CPU_SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "model_init_kwargs": {"dtype": torch.float32},
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


class Clock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, args, state, control, **kwargs):
        self.start = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        self.seconds.append(time.perf_counter() - self.start)


def random_reward(completions, **kwargs):
    return [random.random() for _ in completions]


@torch.no_grad()
def generate(trainer, contexts):
    tokenizer = trainer.processing_class
    batch = tokenizer.pad({"input_ids": contexts}, padding_side="left", return_tensors="pt")
    output = trainer.model.generate(
        **batch, do_sample=True, top_k=0, max_new_tokens=24, use_cache=True
    )
    end = tokenizer.eos_token_id
    replies = output[:, batch["input_ids"].shape[1] :].tolist()
    return [reply[: reply.index(end) + 1] if end in reply else reply for reply in replies]


def two_turns(prompts, trainer):
    """One batched `generate` a turn; the second holds only the episodes that go on."""
    tokenizer = trainer.processing_class
    contexts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    completions = generate(trainer, contexts)
    masks = [[1] * len(reply) for reply in completions]
    going = []
    for i, reply in enumerate(completions):
        result = calculate(tokenizer.decode(reply))
        if result and reply[-1] == tokenizer.eos_token_id:
            turn = f"\n<|im_start|>user\n{result}<|im_end|>\n<|im_start|>assistant\n"
            ids = tokenizer.encode(turn, add_special_tokens=False)
            completions[i] = reply + ids
            masks[i] += [0] * len(ids)
            going.append(i)
    if going:
        replies = generate(trainer, [contexts[i] + completions[i] for i in going])
        for i, reply in zip(going, replies, strict=True):
            completions[i] += reply
            masks[i] += [1] * len(reply)
    return {
        "prompt_ids": contexts,
        "completion_ids": completions,
        "logprobs": None,
        "env_mask": masks,
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="a JSON list of conversations, four a step")
    parser.add_argument("--max-tokens", type=int, required=True)
    parser.add_argument("--two-turns", action="store_true")
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--continuous-batching", action="store_true")
    args = parser.parse_args()

    prompts = json.loads(args.prompts.read_text())
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=len(prompts) * GROUP // EPISODES,
            num_generations=GROUP,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=EPISODES // args.micro_batch,
            max_completion_length=args.max_tokens,
            learning_rate=1e-6,
            beta=0.0,
            shuffle_dataset=False,
            use_transformers_continuous_batching=args.continuous_batching,
            **CPU_SETTINGS,
        )
        trainer = GRPOTrainer(
            args.model,
            reward_funcs=random_reward,
            args=config,
            train_dataset=Dataset.from_list([{"prompt": prompt} for prompt in prompts]),
            rollout_func=two_turns if args.two_turns else None,
            callbacks=[clock],
        )
        trainer.train()
    logs = [row for row in trainer.state.log_history if "completions/mean_length" in row]
    report = {
        "seconds": clock.seconds,
        "reply_tokens": [row["completions/mean_length"] for row in logs],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
