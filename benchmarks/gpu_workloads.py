"""The GPU benchmarks' models and workloads: random weights in real shapes, 16 tasks x 8 episodes.

A random model never stops, so every reply is as long as it may be and shares nothing with the
others: the tree's worst case. No network is needed.
"""

import os
import random
from dataclasses import dataclass

TASKS, GROUP = 16, 8
BETWEEN_TURNS = 64
"""Tokens, with the template's own."""
SHAPES = {
    "0.6B": {"hidden_size": 1024, "intermediate_size": 3072},
    "1.7B": {"hidden_size": 2048, "intermediate_size": 6144},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    | {"num_attention_heads": 32, "tie_word_embeddings": False},
    "tiny": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
    | {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 512},
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|> {{ m.role }} {{ m.content }} <|im_end|> {% endfor %}"
    "{% if add_generation_prompt %}<|im_start|> assistant {% endif %}"
)
SPECIAL = ["<|im_end|>", "<|im_start|>", "system", "user", "assistant"]


@dataclass(frozen=True)
class Workload:
    """In tokens."""

    opening: int
    """Shared by all tasks."""
    task: int
    reply: int
    turns: int = 1

    @property
    def context(self):
        return self.opening + self.task + self.turns * (self.reply + BETWEEN_TURNS)


WORKLOADS = {
    "maths": Workload(0, 100, 256),
    "document": Workload(1536, 512, 128),
    "agent": Workload(1536, 512, 64, turns=4),
}
if os.environ.get("ETUDE_REHEARSAL"):  # to try the scripts where there is no GPU
    TASKS, GROUP, BETWEEN_TURNS = 2, 2, 12
    WORKLOADS = {k: Workload(w.opening // 64, 8, 3, min(w.turns, 2)) for k, w in WORKLOADS.items()}


def config_of(shape):
    from transformers import Qwen3Config

    common = {"vocab_size": 151_936, "num_hidden_layers": 28, "num_attention_heads": 16}
    common |= {"num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
    return Qwen3Config(**common | SHAPES[shape], eos_token_id=0)


def save_model(shape, folder, device):
    """With a tokenizer of one word for each id, so that a text's length in tokens is known."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    config = config_of(shape)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    names = SPECIAL + [f"w{i}" for i in range(len(SPECIAL), config.vocab_size)]
    inner = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "w5"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(SPECIAL[:2])
    PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=SPECIAL[0], pad_token=SPECIAL[0], chat_template=TEMPLATE
    ).save_pretrained(folder)


def token_ids(count, seed):
    return random.Random(seed).choices(range(len(SPECIAL), 500), k=count)


def words(count, seed):
    return " ".join(f"w{i}" for i in token_ids(count, seed))


def rows(workload, steps):
    """Tasks for this many steps, each with a prompt of its own."""
    system = [{"role": "system", "content": words(workload.opening, "opening")}]
    users = ([{"role": "user", "content": words(workload.task, i)}] for i in range(TASKS * steps))
    return [{"prompt": system + user if workload.opening else user} for user in users]


def observation():
    """The template adds 6 tokens to it."""
    return words(BETWEEN_TURNS - 6, random.random())
