"""The official client against a real service."""

import json

import openai
import pytest
import torch

import etude
from etude.core.policy import tool_schema
from tests.rollout.openai_fields import CHAT, TEXT, parameters_of
from tests.service.test_jobs import SMALL
from tests.service.test_tinker import ADAM, DATA
from tests.tiny import make_tokenizer, plain_scores, stock

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = tool_schema("f", "Does it.", None)


def client_of(service, key=None):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{service.url}/v1", api_key=key or service.user(), http_client=http, max_retries=0
    )


def test_a_completion_is_the_models_own_with_its_log_probs(service, tiny):
    tokenizer, net, create = make_tokenizer(), stock(tiny()), client_of(service).completions.create
    prompt = tokenizer.encode("The cat")
    tokens = net.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0].tolist()
    options = {"model": "tiny", "max_tokens": 6, "temperature": 0, "logprobs": 2}
    whole = create(prompt=["The cat", "A"], echo=True, **options)
    (choice, _), expected = whole.choices, plain_scores(net, tokens, range(1, len(tokens)))[0]
    assert choice.text == tokenizer.decode(tokens) and choice.finish_reason == "length"
    assert choice.logprobs.token_logprobs == pytest.approx([None, *expected.tolist()], abs=1e-4)
    assert max(choice.logprobs.top_logprobs[-1].values()) == pytest.approx(
        expected[-1].item(), abs=1e-4
    )
    assert [bool(top) for top in choice.logprobs.top_logprobs] == [False] + [True] * len(expected)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt) + 1, 12)
    text = create(prompt=prompt, **options).choices[0].text
    (cut,) = create(prompt=prompt, stop=(stop := text.replace("\ufffd", "")[-1]), **options).choices
    assert (cut.text, cut.finish_reason) == (text.partition(stop)[0], "stop")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_streamed_text_completion_echoes_its_prompt_once(service):
    create = client_of(service).completions.create
    options = {"model": "tiny", "prompt": "The cat", "seed": 1, "max_tokens": 100}
    options |= {"echo": True, "logprobs": 1}
    (whole,) = create(**options).choices
    pieces = [chunk.choices[0] for chunk in create(**options, stream=True)]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [n for piece in pieces for n in piece.logprobs.text_offset] == whole.logprobs.text_offset
    assert pieces[-1].finish_reason == whole.finish_reason


def test_a_stream_comes_as_it_is_written_and_adds_up_to_the_whole(service):
    create = client_of(service).chat.completions.create
    options = {"model": "tiny", "messages": HELLO, "n": 8, "seed": 1, "max_tokens": 400}
    options |= {"logprobs": True, "top_logprobs": 3}
    whole = create(**options)
    *chunks, last = create(**options, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage
    assert sum(bool(c.choices[0].delta.content) for c in chunks) > 8  # so some came in pieces
    assert len({choice.message.content for choice in whole.choices}) == 8
    for choice in whole.choices:
        pieces = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [piece.finish_reason for piece in pieces][::-1] == [choice.finish_reason] + [
            None
        ] * (len(pieces) - 1)
        assert [t.token for p in pieces for t in p.logprobs.content] == [
            t.token for t in choice.logprobs.content
        ]
        assert all(len(token.top_logprobs) == 3 for token in choice.logprobs.content)


def test_a_jobs_checkpoint_calls_the_tool_that_it_was_taught(service):
    key = service.user()
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"name": "f", "arguments": {"x": 1}}],
    }
    rows = [{"messages": [*HELLO, call], "tools": [TOOL]}]
    taught = {
        "algorithm": "sft",
        "rollout": {"tasks_per_step": 1},
        "optimizer": {"lr": 1e-2},
        "checkpoint": {"every": 0},
    }
    job = etude.Client(service.url, key).submit(model="untied", data=rows, steps=100, **taught)
    assert job.wait()["state"] == "finished"
    client, options = (
        client_of(service, key),
        {"messages": HELLO, "tools": [TOOL], "temperature": 0},
    )
    assert [model.id for model in client.models.list()] == ["tiny", "untied", f"job:{job.id}"]
    assert client.models.retrieve("tiny").id == "tiny"
    (whole,) = client.chat.completions.create(model=f"job:{job.id}", **options).choices
    with client.chat.completions.stream(model=f"job:{job.id}@100", **options) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        (made,) = choice.message.tool_calls
        assert (made.function.name, json.loads(made.function.arguments)) == ("f", {"x": 1})
        assert choice.finish_reason == "tool_calls" and not choice.message.content


def test_adapters_of_jobs_and_of_tinker_are_served_on_the_one_base(service, connect, tmp_path):
    key, tokens = service.user(), [5, 6, 7, 8]
    lora = SMALL | {"model": {"name": "tiny", "lora_rank": 2}, "optimizer": {"lr": 0.1}}
    job = etude.Client(service.url, key).submit(
        **lora, algorithm="sft", data=[{"prompt": "A", "answer": "B"}], steps=2
    )
    training = connect(service, key).create_lora_training_client("tiny", 3).result()
    training.forward_backward(DATA, "cross_entropy")
    training.optim_step(ADAM)
    path = training.save_weights_for_sampler("one").result().path
    job.wait()
    scores = {}
    for name in ("tiny", f"job:{job.id}", path):
        options = {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
        scores[name] = (
            client_of(service, key)
            .completions.create(model=name, **options)
            .choices[0]
            .logprobs.token_logprobs[1:]
        )
    exported = stock(service.run_of(job).export(tmp_path / "model"))
    assert scores[f"job:{job.id}"] == pytest.approx(
        plain_scores(exported, tokens, [1, 2, 3])[0].tolist(), abs=1e-4
    )
    assert len(set(map(tuple, scores.values()))) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frequency_penalty": 1}, "frequency_penalty"),
        ({"response_format": {"type": "grammar"}}, "response_format: .* cannot be honoured"),
        ({"max_tokens": 2000, "stream": True}, "over the limit of 1,024"),
        ({"n": 100, "max_tokens": 900}, "over the limit of 50,000 tokens"),
        ({"model": "/etc"}, "not one that the admin allows"),
        ({"messages": [{"role": "user", "content": "", "images": ["/a.png"]}]}, "as a data URL"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(service, options, message):
    with pytest.raises(openai.APIStatusError, match=message) as refused:
        client_of(service).chat.completions.create(**{"model": "tiny", "messages": HELLO} | options)
    assert refused.value.status_code < 500


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_harmless_parameters_of_the_openai_package_change_nothing(service):
    client = client_of(service)
    plain = {"model": "tiny", "temperature": 0, "max_tokens": 4}
    chats = [client.chat.completions.create(**CHAT | plain)]
    chats.append(client.chat.completions.create(messages=CHAT["messages"], **plain))
    assert chats[0].choices == chats[1].choices
    assert TEXT.keys() == parameters_of(openai.types.completion_create_params)
    texts = [client.completions.create(**body | plain) for body in (TEXT, {"prompt": "Hello"})]
    assert texts[0].choices == texts[1].choices
