"""One forward and backward pass of a Qwen3-shaped model, on the tree and as plain sequences.

The weights are random, so no network is needed. `make gpu-check` runs it on CUDA.

python benchmarks/tree_against_flat.py --device cuda
python benchmarks/tree_against_flat.py --device cpu --layers 1 --prompt 64 --reply 8
"""

import argparse
import sys
import tempfile
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from etude.core.engines import Branch
from etude.model.config import ModelConfig
from etude.model.source import Source
from etude.model.weights import load_model

QWEN3_600M = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
TASKS, GROUP = 4, 8


def timed(module, passes):
    """The best of three runs after one to warm up, the log-probs, and the gradient."""
    seconds = []
    for _ in range(4):
        module.zero_grad()
        started = time.perf_counter()
        found = []
        for logprobs in passes():
            logprobs.sum().backward()
            found.append(logprobs.detach().flatten())
        scores = torch.cat(found).cpu()  # waits for the device
        seconds.append(time.perf_counter() - started)
    return min(seconds[1:]), scores, torch.cat([p.grad.flatten() for p in module.parameters()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--prompt", type=int, default=1024, help="half of it is shared by all")
    parser.add_argument("--reply", type=int, default=128)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        config = Qwen3Config(num_hidden_layers=args.layers, **QWEN3_600M)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        model = load_model(Source(folder), ModelConfig(device=args.device))
        device, dtype = model.device, model.head.weight.dtype
        plain = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    if device.type != torch.device(args.device).type or not model.shares:
        sys.exit(f"The tree is not running on {args.device}.")

    tokens = np.random.default_rng(0).integers(0, 150_000, (TASKS, GROUP, args.prompt + args.reply))
    tokens[:, :, : args.prompt] = tokens[:, :1, : args.prompt]
    tokens[:, :, : args.prompt // 2] = tokens[0, 0, : args.prompt // 2]
    targets = range(args.prompt, args.prompt + args.reply)

    def tree():
        yield model([Branch(row, targets) for group in tokens.tolist() for row in group], 1.0)[0]

    def flat():
        for group in torch.as_tensor(tokens, device=device):
            logits = plain(group[:, :-1], logits_to_keep=args.reply, use_cache=False).logits
            yield logits.float().log_softmax(-1).gather(-1, group[:, args.prompt :, None])

    (ours, found, gradient), (theirs, expected, reference) = timed(model, tree), timed(plain, flat)
    gap = (found - expected).abs().mean().item()
    error = ((gradient.float() - reference.float()).norm() / reference.float().norm()).item()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{name}, {dtype}: flat {theirs:.3f} s, tree {ours:.3f} s, {theirs / ours:.1f}x")
    print(f"mean log-prob difference {gap:.1e}, relative gradient difference {error:.1e}")
    if max(gap, error) > (1e-3 if dtype == torch.float32 else 0.1):
        sys.exit("The tree and the plain model disagree.")


if __name__ == "__main__":
    main()
