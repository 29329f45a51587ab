"""TRL's side of the speed comparison: GRPOTrainer steps over a given list of prompts, timed.

`speed.py` runs this in a process of its own. It prints one JSON object.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean

import common  # noqa: F401  (it turns TRL's telemetry off)
import torch
from datasets import Dataset
from random_rewards import GO_ON
from transformers import DynamicCache, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from etude.envs.calculator import ANSWER, calculate

GROUP = 8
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
    def __init__(self, target=None):
        self.seconds, self.rewards, self.target = [], [], target

    def on_step_begin(self, args, state, control, **kwargs):
        self.start = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        self.seconds.append(time.perf_counter() - self.start)
        if self.target and len(self.rewards) >= 3 and fmean(self.rewards[-3:]) >= self.target:
            control.should_training_stop = True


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


@torch.no_grad()
def eight_turns(prompts, trainer):
    """The keys and values are kept from turn to turn, and a group's prompt is read once."""
    tokenizer, model = trainer.processing_class, trainer.model
    contexts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    ids = torch.tensor(contexts)  # one task a step, so they are alike
    seen, cache = torch.ones_like(ids), DynamicCache()
    model.model(ids[:1, :-1], past_key_values=cache)
    cache.batch_repeat_interleave(len(ids))
    turn = f"<|im_end|>\n<|im_start|>user\n{GO_ON}<|im_end|>\n<|im_start|>assistant\n"
    between = torch.tensor(tokenizer.encode(turn, add_special_tokens=False)).repeat(len(ids), 1)
    written = torch.zeros_like(ids)
    for left in reversed(range(8)):
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": 16, "use_cache": True}
        output = model.generate(ids, attention_mask=seen, past_key_values=cache, **options)
        ends = output[:, ids.shape[1] :] == tokenizer.eos_token_id
        real = (ends.cumsum(1) - ends.long() == 0).long()
        ids, seen, written = output, torch.cat([seen, real], 1), torch.cat([written, real], 1)
        if left:
            shown = torch.ones_like(between)
            shown[:, 0] = ~ends.any(1)
            ids, seen = torch.cat([ids, between], 1), torch.cat([seen, shown], 1)
            written = torch.cat([written, 0 * shown], 1)
    seen[:, : len(contexts[0])] = 0
    completions, masks = (
        [row[kept].tolist() for row, kept in zip(rows, seen.bool(), strict=True)]
        for rows in (ids, written)
    )
    return {
        "prompt_ids": contexts,
        "completion_ids": completions,
        "logprobs": None,
        "env_mask": masks,
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="a JSON list of rows, each with a prompt")
    parser.add_argument("--max-tokens", type=int, required=True)
    parser.add_argument("--turns", type=int, choices=(1, 2, 8), default=1)
    parser.add_argument("--tasks", type=int, default=4, help="a step")
    parser.add_argument("--target", type=float, help="learn the calculator, up to this reward")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--continuous-batching", action="store_true")
    args = parser.parse_args()

    rows, clock = json.loads(args.prompts.read_text()), Clock(args.target)

    def right_answer(completions, answer, **kwargs):
        lasts = (chat[-1]["content"].rpartition("assistant\n")[2] for chat in completions)
        pairs = zip(map(ANSWER.findall, lasts), answer, strict=True)
        rewards = [float(given == [str(right)]) for given, right in pairs]
        clock.rewards.append(fmean(rewards))
        return rewards

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=len(rows) // args.tasks,
            num_generations=GROUP,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=args.tasks * GROUP // args.micro_batch,
            max_completion_length=args.max_tokens,
            learning_rate=args.lr,
            lr_scheduler_type="constant",
            beta=0.0,
            shuffle_dataset=False,
            use_transformers_continuous_batching=args.continuous_batching,
            **CPU_SETTINGS,
        )
        trainer = GRPOTrainer(
            args.model,
            reward_funcs=right_answer if args.target else random_reward,
            args=config,
            train_dataset=Dataset.from_list(rows),
            rollout_func={2: two_turns, 8: eight_turns}.get(args.turns),
            callbacks=[clock],
        )
        trainer.train()
    logs = [row for row in trainer.state.log_history if "completions/mean_length" in row]
    report = {
        "seconds": clock.seconds,
        "rewards": clock.rewards,
        "reply_tokens": [row["completions/mean_length"] for row in logs],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
