"""Peak memory of `etude train` on one example of 65,536 tokens, with a tiny random model.

python benchmarks/long_episode.py
"""

import argparse
import json
import random
import string
import sys
import tempfile
from pathlib import Path

from common import HERE, measure, print_row

import etude

sys.path.append(str(HERE.parent))
from tests.tiny import save_model

LENGTH, MARKUP = 65_536, 22
SHAPE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 16}
SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1, "initializer_range": 0.02}
MODES = {
    "offload": "learner.activation_offload=true",
    "recompute": "learner.activation_checkpointing=true",
    "neither": "learner.activation_checkpointing=false",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", help=f"from {', '.join(MODES)}; default the first two")
    modes = parser.parse_args().modes or list(MODES)[:2]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_model(folder / "model", "qwen3", max_position_embeddings=LENGTH, **SHAPE)
        answer = "".join(random.Random(0).choices(string.digits, k=LENGTH - MARKUP))
        (folder / "rows.json").write_text(json.dumps([{"prompt": "Go", "answer": answer}]))
        (folder / "long.toml").write_text(
            "steps = 1\nmodel.name = './model'\nalgorithm.name = 'sft'\nenv.data = 'rows.json'\n"
            f"rollout = {{tasks_per_step = 1, max_context = {LENGTH}}}\n"
        )
        for i, mode in enumerate(modes):
            command = ["train", folder / "long.toml", MODES[mode], "--out", folder / mode]
            _, _, peak = measure("-m", "etude", *command)
            (step,) = etude.Run(folder / mode).metrics
            row = {
                "activations": mode,
                "tokens": f"{step['tokens_flat']:,}",
                "peak GB": f"{peak:.1f}",
            }
            row |= {
                "seconds": f"{step['seconds']:.0f}",
                "gradient norm": f"{step['grad_norm']:.5f}",
            }
            print_row(row, header=i == 0)


if __name__ == "__main__":
    main()
