"""The peers' side of the GPU benchmark, on the model that `gpu_etude.py prepare` has saved.

python benchmarks/gpu_peers.py trl FOLDER [--lora-rank 32]
VLLM_VENV/bin/python benchmarks/gpu_peers.py vllm FOLDER
"""

import argparse
import os
import random
import tempfile
import time

import common  # noqa: F401  (it turns TRL's telemetry off)
import gpu_workloads as work
from gpu_workloads import DEVICE, GROUP, TASKS, WORKLOADS, result

MICRO_BATCHES = {"maths": 32, "document": 8, "agent": 8}
"""About 12,000 to 20,000 tokens a pass, with no recomputation. Halved if they do not fit."""


def with_vllm(args):
    """With its defaults: CUDA graphs, compiled layers and prefix caching."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if DEVICE == "cpu":
        os.environ.update(VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
    from vllm import LLM, SamplingParams

    llm = LLM(args.folder, dtype="bfloat16", max_model_len=3072, enforce_eager=DEVICE == "cpu")

    def generate(contexts, length):
        params = SamplingParams(max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False)
        outputs = llm.generate([{"prompt_token_ids": c} for c in contexts], params, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs]

    for name, workload in WORKLOADS.items():
        llm.reset_prefix_cache()
        result(**{f"{name}/vLLM": work.time_sampling(workload, generate)})


def several_turns(workload):
    """A rollout that reads a group's prompt once, and keeps keys and values from turn to turn."""
    import torch
    from transformers import DynamicCache

    @torch.no_grad()
    def rollout(prompts, trainer):
        tokenizer, model = trainer.processing_class, trainer.model
        contexts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        ids, cache = torch.tensor(contexts, device=DEVICE), DynamicCache()
        model(ids[::GROUP, :-1], past_key_values=cache, logits_to_keep=1)
        cache.batch_repeat_interleave(GROUP)
        options = {"do_sample": True, "top_k": 0, "use_cache": True}
        options |= {"max_new_tokens": workload.reply, "min_new_tokens": workload.reply}
        written = []
        for turn in range(workload.turns):
            if turn:
                between = [work.token_ids(work.BETWEEN_TURNS, random.random()) for _ in contexts]
                ids = torch.cat([ids, torch.tensor(between, device=DEVICE)], 1)
                written += [0] * work.BETWEEN_TURNS
            seen = torch.ones_like(ids)
            ids = model.generate(ids, attention_mask=seen, past_key_values=cache, **options)
            written += [1] * workload.reply
        return {
            "prompt_ids": contexts,
            "completion_ids": ids[:, len(contexts[0]) :].tolist(),
            "logprobs": None,
            "env_mask": [written] * len(contexts),
        }

    return rollout


def with_trl(args):
    """The second step of each workload. On an H100 the first took up to three times as long."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or loading a model needs the network
    import torch

    for name, workload in WORKLOADS.items():
        size = min(MICRO_BATCHES[name], TASKS * GROUP)
        try:
            seconds = trl_step(args, workload, size)
        except torch.OutOfMemoryError:
            seconds, size = None, size // 2
        seconds = seconds or trl_step(args, workload, size)
        result(**{f"{name}/TRL": seconds, f"{name}/TRL's micro-batch": size})


def trl_step(args, workload, micro_batch):
    import gc

    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    times = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *arguments, **options):
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    def noise(completions, **_):
        return [random.random() for _ in completions]

    gc.collect()
    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            out,
            max_steps=2,
            num_generations=GROUP,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=TASKS * GROUP // micro_batch,
            max_completion_length=workload.reply,
            learning_rate=1e-6,
            beta=0.0,
            bf16=True,
            use_cpu=DEVICE == "cpu",
            model_init_kwargs={"dtype": torch.bfloat16},
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        lora = LoraConfig(r=args.lora_rank, target_modules="all-linear") if args.lora_rank else None
        GRPOTrainer(
            args.folder,
            noise,
            config,
            Dataset.from_list(work.rows(workload, 2)),
            rollout_func=several_turns(workload) if workload.turns > 1 else None,
            callbacks=[Clock()],
            peft_config=lora,
        ).train()
    return times[-1] - times[-2]


if __name__ == "__main__":
    peers = {"trl": with_trl, "vllm": with_vllm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("folder")
    parser.add_argument("--lora-rank", type=int, default=0)
    args = parser.parse_args()
    peers[args.peer](args)
