"""Output formats and thinking budgets in the engine, and the learner's scores of such replies."""

import json
import re
import zlib
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import torch

from etude.chat.markup import with_markup
from etude.chat.template import ChatTemplate
from etude.chat.tokenizer import SafeTokenizer
from etude.core.engines import Branch, Request, SamplingParams
from etude.core.formats import FormatFailed, OutputFormat
from etude.model.backend import Backend
from etude.sampler import guide
from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from etude.sampler.format_check import check_format, fits
from tests.sampler.test_engine import run
from tests.tiny import VOCABULARY, load, make_tokenizer, real_template, stock

pytestmark = pytest.mark.parity

TOKENIZER = SafeTokenizer(make_tokenizer())
END = TOKENIZER.added["<|im_end|>"]
WORDS = ["cat", "cats", "car", "dog"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 3},
        "legs": {"type": "integer", "minimum": 0, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["a", None]}, "maxItems": 2},
    },
    "required": ["name", "legs"],
    "additionalProperties": False,
}

CHAIN = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(2500)} | {"2500": {}}
"""It overflows llguidance's stack."""


def held(max_tokens=8, settings=None, **given):
    fields = {"stop_ids": frozenset([END]), "reports_masks": True, **(settings or {})}
    return SamplingParams(max_tokens, format=OutputFormat.of(**given), **fields)


def engine_of(folder, tokenizer=TOKENIZER, slots=None, max_context=128):
    model = load(folder)
    if model.backend.name == "cuda":  # its fallback is tested here, and the rest in tests/gpu
        model.backend = Backend(model.device)
    config = SamplerConfig(cache_gb=slots and (slots + 0.5) * model.kv_bytes_per_token / 1e9)
    return Engine(model, config, max_context, tokenizer.decode, tokenizer_json=tokenizer.to_json)


def allowed_after(reply, words):
    """Worked out from the texts, with no grammar library."""
    text = TOKENIZER.decode(reply)
    pieces = {i: TOKENIZER.decode([i]) for i in range(VOCABULARY) if i != END}
    fitting = [i for i, p in pieces.items() if p and any(w.startswith(text + p) for w in words)]
    return fitting + [END] * (text in words)


def constrained_scores(net, context, reply, words, temperature=1.0, top_k=0):
    """Plain transformers' log-probs and entropy among the tokens that `words` allow."""
    logits = net(torch.tensor([context + reply])).logits[0, len(context) - 1 :] / temperature
    logprobs, entropy = [], []
    for i, token in enumerate(reply):
        ids = allowed_after(reply[:i], words)
        logp = logits[i, ids].log_softmax(-1)
        entropy.append(-(logp.exp() * logp).sum())
        kept = logp.topk(min(top_k or len(ids), len(ids))).values
        logprobs.append(logp[ids.index(token)] - kept.logsumexp(0))
    return torch.stack(logprobs), torch.stack(entropy)


def assert_constrained(net, request, sample, words):
    sampling, context = request.sampling, list(request.context)
    assert sample.finish == "stop" and TOKENIZER.decode(sample.tokens[:-1]) in words
    settings = sampling.temperature or 1.0, sampling.top_k
    expected = constrained_scores(net, context, sample.tokens, words, *settings)[0]
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    for i, mask in enumerate(sample.masks):
        bits = np.unpackbits(np.frombuffer(zlib.decompress(mask), np.uint8), bitorder="little")
        assert set(np.flatnonzero(bits)) == set(allowed_after(sample.tokens[:i], words))
    assert len(sample.masks) == len(sample.tokens)


def mixed_requests():
    """One prompt, so that all begin with one row of logits."""
    top_k = {"top_k": 2, "reports_candidates": True, "temperature": 0.7}
    kinds = [(WORDS, {}), (WORDS, top_k), (["car", "do"], {"temperature": 0}), (WORDS, {})]
    return [
        (Request([5, 6, 7], held(8, settings, choice=words), seed), words)
        for seed, (words, settings) in enumerate(kinds)
    ]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "bloom"])
def test_the_sampler_and_the_learner_both_give_the_constrained_policy(tiny, family):
    net, model, mixed = stock(tiny(family)), load(tiny(family)), mixed_requests()
    engine, free = engine_of(tiny(family)), Request([5, 6, 7], SamplingParams(4))
    unheld, *samples = run(engine, [free, *(request for request, _ in mixed)])
    assert (unheld.tokens, unheld.masks) == (run(engine, [free])[0].tokens, [])

    branches, expected = [], []
    for (request, words), sample in zip(mixed, samples, strict=True):
        assert_constrained(net, request, sample, words)
        tokens = [5, 6, 7, *sample.tokens]
        targets = range(3, len(tokens))
        branches.append(Branch(tokens, targets, (), None, sample.candidates, None, sample.masks))
        top_k = request.sampling.top_k
        expected.append(constrained_scores(net, [5, 6, 7], sample.tokens, words, 0.7, top_k))
    plain = (net(torch.tensor([[5, 6, 7]])).logits[0, -1:] / 0.7).log_softmax(-1)
    expected.append((plain[:, 9], -(plain.exp() * plain).sum(-1)))
    model.backend.head.chunk_logits = 4 * VOCABULARY
    found = model([*branches, Branch([5, 6, 7, 9], [3])], 0.7)
    logprobs, entropy = (torch.cat(part) for part in zip(*expected, strict=True))
    torch.testing.assert_close(found.logprobs.cpu(), logprobs, atol=1e-4, rtol=0)
    torch.testing.assert_close(found.entropy.cpu(), entropy, atol=1e-4, rtol=0)
    (found.logprobs.sum() + 0.3 * found.entropy.sum()).backward()
    (logprobs.sum() + 0.3 * entropy.sum()).backward()
    for ours, theirs in zip(model.net.parameters(), net.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=1e-3, rtol=1e-3)


def test_replies_stay_valid_and_the_same_through_preemption_and_updates(tiny):
    samplings = [held(70, json_schema=SCHEMA), held(70, regex=r"\d{2}-(é|<\|im_start\|>)")]
    requests = [Request([5, 6, seed], samplings[seed % 2], seed) for seed in range(8)]
    calm = run(engine_of(tiny()), requests)
    engine = engine_of(tiny(), slots=80, max_context=80)
    futures, steps = engine.submit(requests), 0
    while engine.step():
        if (steps := steps + 1) % 9 == 0:
            engine.update_weights(steps)
    for i, (future, sample) in enumerate(zip(futures, calm, strict=True)):
        assert (future.result().tokens, future.result().masks) == (sample.tokens, sample.masks)
        assert sample.finish == "stop" and max(sample.tokens[:-1]) < END  # no special or padding
        text = TOKENIZER.decode(sample.tokens[:-1])
        if i % 2:
            assert re.fullmatch(samplings[1].format.text, text, re.ASCII)
        else:
            jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("max_tokens", "stop", "text", "finish"),
    [(2, "z", "xy", "length"), (9, "y", "xy", "length"), (9, ".", "xy.", "stop")],
)
def test_a_reply_that_ends_in_mid_format_counts_as_cut(tiny, max_tokens, stop, text, finish):
    sampling = held(max_tokens, {"stop": (stop,)}, choice=["xy."])
    (sample,) = run(engine_of(tiny()), [Request([5], sampling)])
    assert (TOKENIZER.decode(sample.tokens), sample.finish) == (text, finish)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"regex": "a(?=b)"}, "a regex cannot be used: look-around"),
        ({"regex": r"[^\s\S]"}, "no text fits it"),
        ({"regex": "a" * 100_001}, "the limit is 100,000"),
        ({"regex": "a", "choice": ["a"]}, "one format"),
        ({"choice": []}, "list of texts"),
        ({"choice": "ab"}, "list of texts"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": "[]"}, "must be an object"),
        ({"json_schema": {"type": "strin"}}, "Invalid type: strin"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#"}}, "no text fits it"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": '{"items": ' * 500 + "{}" + "}" * 500}, "recursion|too deeply"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "nested too deeply"),
        ({"choice": ["\ud800"]}, "surrogate"),
        pytest.param({"regex": "a?" * 49_000}, "takes over 2 s", marks=pytest.mark.slow),
    ],
)
def test_a_format_that_cannot_be_followed_is_refused_with_its_cause(given, cause):
    with pytest.raises(ValueError, match=cause):
        check_format(OutputFormat.of(**given))


def test_a_large_choice_with_odd_characters_passes_its_trial():
    odd = 'a\0\x7f\u2028"\\/👋'
    output_format = OutputFormat.of(choice=[odd, *map(str, range(1000))])
    assert [fits(output_format, text) for text in (odd, "999", "1000")] == [True, True, False]


def test_a_slow_grammar_fails_only_its_own_requests(tiny, monkeypatch):
    engine = engine_of(tiny())
    engine.grammars.patience = 1000
    slow, other = held(regex="a+b"), held(choice=["xy"])
    engine.grammars.prepare(slow).overrun = 2000
    monkeypatch.setattr(guide, "CACHED_MASKS", 1)
    futures = engine.submit([Request([5], slow), Request([5], other)])
    while engine.step():
        pass
    with pytest.raises(FormatFailed, match="too slow"):
        futures[0].result()
    assert TOKENIZER.decode(futures[1].result().tokens[:-1]) == "xy"


def thinker(name, special, **kwargs):
    eos = "<|return|>" if name == "gptoss" else "<|im_end|>"
    return ChatTemplate(make_tokenizer(real_template(name), special, eos), kwargs=kwargs)


QWEN = ("<|im_start|>", "<think>", "</think>", "<tool_call>")
HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>")
CALL = '<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>'
FINAL = "<|channel|>final<|message|>cat"
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
GRAMMARS = {
    "special tags": (
        ("qwen3", QWEN),
        ["cat", "<think>a<b\n</think>\n\ncat", CALL, f"<think></think>{CALL}"],
        ["dog", "<think>cat", "<think></think>dog", "cat<think></think>", "So" + CALL],
    ),
    "plain tags": (
        ("qwen3", QWEN[:1]),
        ["cat", "<think>a</think>\n\ncat", CALL],
        ["<think>cat", "<think></think>a</think>cat"],
    ),
    "harmony": (
        ("gptoss", HARMONY),
        [FINAL, ANALYSIS + FINAL, ANALYSIS + "<|channel|>commentary to=functions.add<|message|>{}"],
        ["cat", ANALYSIS + "cat"],
    ),
}


@pytest.mark.parametrize(("model", "good", "bad"), GRAMMARS.values(), ids=GRAMMARS)
def test_a_format_holds_after_the_thought_unless_the_reply_is_a_call(model, good, bad):
    template = thinker(*model)
    tokenizer = template.tokenizer
    grammars = guide.Grammars(tokenizer.to_json, VOCABULARY, tokenizer.decode)
    sampling = replace(held(choice=["cat"]), stop_ids=template.stop_ids)
    prompt = template.render([{"role": "user", "content": "Hi"}])
    sampling = with_markup(template, sampling, prompt, "", has_tools=True)
    fitting = [t for t in good + bad if grammars.is_complete(sampling, tokenizer.encode(t))]
    assert fitting == good


def test_where_thinking_is_off_or_the_reply_is_begun_the_format_goes_on_from_there():
    template = thinker("qwen3", QWEN, enable_thinking=False)
    tokenizer, prompt = template.tokenizer, template.render([{"role": "user", "content": "Hi"}])
    grammars = guide.Grammars(tokenizer.to_json, VOCABULARY, tokenizer.decode)
    whole, begun, wrong = (
        with_markup(template, held(choice=["cat"]), prompt + start, start, False)
        for start in ("", "c", "d")
    )
    assert not grammars.is_complete(whole, tokenizer.encode("<think></think>cat"))
    assert grammars.is_complete(begun, tokenizer.encode("at"))
    with pytest.raises(FormatFailed, match="does not fit its format"):
        grammars.guide(wrong)


def budgeted(template, start, budget, **given):
    sampling = replace(held(24, **given), thinking_budget=budget, stop_ids=template.stop_ids)
    return with_markup(template, sampling, start, start, False)


@pytest.mark.parametrize("special", [QWEN, QWEN[:1]], ids=["special tags", "plain tags"])
def test_a_budget_closes_only_a_thought_that_is_open(tiny, special):
    template = thinker("qwen3", special)
    engine, decode = engine_of(tiny(), template.tokenizer), template.tokenizer.decode
    for seed in (0, 1, 3):  # with which no reply ends before its budget
        kinds = [("<think>", 3, {}), ("<think>", 3, {"choice": WORDS}), ("<think>", 0, {})]
        kinds += [("Hi", 3, {}), ("<think>", 22, {})]
        samplings = [budgeted(template, start, budget, **given) for start, budget, given in kinds]
        requests = [Request([5, 6], s, seed) for s in (*samplings, SamplingParams(24))]
        plain, chosen, at_once, unopened, roomless, free = run(engine, requests)
        for sample in (plain, chosen, at_once):
            start, end = sample.forced
            assert decode(sample.tokens[start:end]) == "\n</think>\n\n"
            assert sample.logprobs[start:end] == [0] * (end - start) and len(sample.tokens) > end
        assert (plain.forced[0], at_once.forced[0], plain.tokens[:3]) == (3, 0, free.tokens[:3])
        thought, _, answer = decode(chosen.tokens[:-1]).partition("\n</think>\n\n")
        assert answer in WORDS and "\ufffd" not in thought and 3 <= chosen.forced[0] <= 6
        for sample in (unopened, roomless):
            assert sample.forced is None and sample.tokens == free.tokens[: len(sample.tokens)]
