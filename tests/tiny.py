"""Tiny random models and a byte-level tokenizer, made on the spot."""

import os
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessorPil,
)

from etude.model import weights
from etude.model.config import ModelConfig
from etude.model.source import Source

DEVICE = os.environ.get("ETUDE_TEST_DEVICE", "cpu")
"""`make gpu-check` runs the parity tests with this set to cuda."""

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PARTS_CHATML = CHATML.replace(
    "{{ m.content }}",
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text | default('') }}"
    "{% endfor %}",
)
"""Like SmolVLM's, it reads only lists of parts."""
TRL_TEMPLATES = (
    Path(spec.origin).parent / "chat_templates" if (spec := find_spec("trl")) else Path()
)
"""The trl package ships the models' own templates, and variants of its own for training."""
REAL_TEMPLATES = sorted(p.stem for p in TRL_TEMPLATES.glob("*.jinja") if "_training" not in p.stem)
VOCABULARY = 272
"""Wider than the tokenizer, as real output layers are."""
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "glm4_moe": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "use_qk_norm": True,
    },
    "mistral": {"sliding_window": 5},
    "gemma3_text": MIXED,
    "gemma2": {**MIXED, "attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0},
    "gemma4_text": {**MIXED, "global_head_dim": 16, "hidden_size_per_layer_input": 0},
    "gpt_oss": {**MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"logits_scaling": 3.0},
    "phi": {},
    "gpt2": {"resid_pdrop": 0.5, "attn_pdrop": 0.5},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": {**DELTA_NET, **EXPERTS, "shared_expert_intermediate_size": 16},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "num_hidden_layers": 4,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 2,
        "chunk_size": 8,
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 8,
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
    },
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 48},
    "bloom": {},
}
HYBRIDS = ["lfm2", "qwen3_5_text", "qwen3_next", "nemotron_h", "granitemoehybrid"]
UNSHARED = ["llama4_text", "bloom"]
SHARED = [family for family in FAMILIES if family not in UNSHARED]


def make_tokenizer(template=CHATML, special=("<|im_start|>",), eos="<|im_end|>", bos=None):
    """One token a byte, and a few longer ones, so that a text has more than one spelling."""
    merges = [("c", "a"), ("ca", "t"), ("Ċ", "Ċ")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([token for token in (eos, bos, *special) if token])
    if bos:
        inner.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, inner.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=eos, pad_token=eos, bos_token=bos, chat_template=template
    )


def real_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def save_model(folder, family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **{**SHAPE, **FAMILIES[family], **changes})
    net = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in net.named_parameters():
            if name.endswith("A_log"):  # a state that is soon forgotten would hide faults
                parameter.fill_(-3)
            if parameter.ndim == 1:  # so would norms and biases that are ones and zeros
                parameter += 0.2 * torch.randn_like(parameter)
    net.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def save_vision_model(folder):
    """SmolVLM's architecture, with 4 tokens for an image of 32 pixels."""
    torch.manual_seed(0)
    special = ("<|im_start|>", "<image>", "<fake_token_around_image>", "<global-img>")
    tokenizer = make_tokenizer(None, special)
    side = {"longest_edge": 32}
    pixels = Idefics3ImageProcessorPil(size=side, max_image_size=side, do_image_splitting=False)
    Idefics3Processor(pixels, tokenizer, 4, PARTS_CHATML).save_pretrained(folder)
    eye = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = AutoConfig.for_model(
        "idefics3",
        text_config={"model_type": "llama", **SHAPE},
        vision_config={**eye, "image_size": 32, "patch_size": 8, "initializer_range": 0.15},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
        initializer_range=0.15,
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def save_qwen_vision_model(folder):
    """Qwen3.5 as it is published: a hybrid with a vision tower. A token is 16 x 16 pixels."""
    torch.manual_seed(0)
    special = (
        "<|im_start|>",
        "<|image_pad|>",
        "<|video_pad|>",
        "<|vision_start|>",
        "<|vision_end|>",
    )
    template = PARTS_CHATML.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    tokenizer = make_tokenizer(template, special)
    tokenizer.save_pretrained(folder)
    size = {"shortest_edge": 16 * 16, "longest_edge": 64 * 128}
    pixels = Qwen2VLImageProcessorPil(size=size, patch_size=8)
    pixels.processor_class = "Qwen3VLProcessor"
    pixels.save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config={**SHAPE, **DELTA_NET, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "patch_size": 8,
            "out_hidden_size": SHAPE["hidden_size"],
            "num_position_embeddings": 16,
            "initializer_range": 0.15,
        },
        **{
            f"{name}_token_id": tokenizer.convert_tokens_to_ids(token)
            for name, token in zip(
                ("image", "video", "vision_start", "vision_end"), special[1:], strict=True
            )
        },
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def load(folder, **settings):
    """As Etude loads it."""
    config = ModelConfig(name=str(folder), **{"device": DEVICE, "dtype": "float32", **settings})
    model = weights.load_model(Source.find(str(folder)), config)
    assert model.device.type == DEVICE
    return model


def stock(folder):
    """As transformers loads it, with its simplest attention."""
    return AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    ).eval()


def plain_scores(net, tokens, targets, temperature=1.0):
    """Log-probs and entropy at `targets`, from one sequence on its own."""
    ids = torch.tensor(tokens)
    logits = net(input_ids=ids[None]).logits[0, [i - 1 for i in targets]]
    logp = (logits / temperature).log_softmax(-1)
    return logp[range(len(targets)), ids[list(targets)]], -(logp.exp() * logp).sum(-1)
