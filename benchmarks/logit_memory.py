"""Peak memory of a backward pass whose logits, held at once, would take 19.9 GB.

python benchmarks/logit_memory.py
"""

import resource
import tempfile

import numpy as np
from transformers import AutoModelForCausalLM, LlamaConfig

from etude.core.engines import Branch, Datum
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.model.config import ModelConfig
from etude.model.source import Source
from etude.model.weights import load_model
from etude.optim.allocator import retained_memory
from etude.optim.config import OptimizerConfig

VOCABULARY, EPISODES, LENGTH = 151_936, 8, 4096


def main():
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, max_position_embeddings=LENGTH, **shape
    )
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        model = load_model(Source(folder), ModelConfig(device="cpu"))
    at_once = LearnerConfig(micro_batch_tokens=EPISODES * LENGTH)
    learner = LocalLearner(model, Source(folder), at_once, OptimizerConfig())
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (EPISODES, LENGTH)).tolist()
    data = [Datum([Branch(row, range(1, LENGTH))]) for row in tokens]
    with retained_memory():
        result = learner.forward_backward(data, 1.0, lambda scores, _: -scores.logprobs.mean())
        learner.step(1e-5)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{result.tokens_computed:,} tokens in one pass, peak {peak:.2f} GB")


if __name__ == "__main__":
    main()
