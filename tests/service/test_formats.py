"""Output formats and thinking budgets, from the official clients to a real service."""

import json
import re

import anthropic
import openai
import pytest

import etude
from tests.service.test_chat_apis import anthropic_client
from tests.service.test_openai import HELLO, client_of
from tests.training.test_formats import Pet
from tests.training.toys import TASKS, Twice

SCHEMA = Pet.model_json_schema() | {"additionalProperties": False}


@pytest.mark.filterwarnings("ignore:deprecated")
def test_each_api_holds_its_replies_to_a_format_whole_or_streamed(service):
    client, messages = client_of(service), anthropic_client(service).messages
    chat = client.chat.completions
    parsed = chat.parse(model="tiny", messages=HELLO, response_format=Pet, n=8, seed=0)
    assert {choice.message.parsed.kind for choice in parsed.choices} == {"cat", "dog"}
    with client.responses.stream(model="tiny", input="Hello", text_format=Pet) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Pet)
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    with messages.stream(model="tiny", messages=HELLO, max_tokens=99, output_config=config) as it:
        assert json.loads(it.get_final_text()).keys() == {"kind", "tame"}
    loose = {"type": "json_object"}
    (cut,) = chat.create(model="tiny", messages=HELLO, response_format=loose, max_tokens=1).choices
    assert (cut.message.content, cut.finish_reason) == ("{", "length")
    body = {"structured_outputs": {"regex": r"\d{3}"}}
    (text,) = client.completions.create(
        model="tiny", prompt="A", logprobs=20, extra_body=body
    ).choices
    assert re.fullmatch("[0-9]{3}", text.text)
    assert sorted(text.logprobs.top_logprobs[0]) == list("0123456789")


def test_a_budget_ends_the_thought_and_the_format_follows(service):
    """A random model thinks only where a format leaves it little else to write."""
    body = {"structured_outputs": {"choice": ["yes"]}, "thinking_token_budget": 12}
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 40}
    chat = client_of(service).chat.completions.create(**options, n=8, seed=0, extra_body=body)
    texts = [choice.message.content for choice in chat.choices]
    assert {choice.finish_reason for choice in chat.choices} == {"stop"} and set(texts) == {"yes"}
    assert any(getattr(choice.message, "reasoning_content", "") for choice in chat.choices)

    options["output_config"] = {"format": {"type": "json_schema", "schema": {"const": 1}}}
    options["thinking"] = {"type": "enabled", "budget_tokens": 12}
    messages = anthropic_client(service).messages
    replies = (messages.create(**options) for _ in range(60))
    reply = next(reply for reply in replies if reply.content[0].type == "thinking")
    assert (reply.content[1].text, reply.stop_reason) == ("1", "end_turn")


def test_a_bad_format_is_refused_under_the_name_that_its_api_gives_it(service):
    client, bad = client_of(service), {"type": "json_schema", "schema": {"type": "strin"}}
    with pytest.raises(openai.BadRequestError, match=r"text\.format: .*Invalid type: strin"):
        client.responses.create(model="tiny", input="Hi", text={"format": bad | {"name": "a"}})
    with pytest.raises(anthropic.BadRequestError, match=r"output_config\.format: .*Invalid type"):
        anthropic_client(service).messages.create(
            model="tiny", messages=HELLO, max_tokens=9, output_config={"format": bad}
        )
    for given, cause in [({"grammar": "a"}, "cannot be honoured"), ({"regex": "("}, "unclosed")]:
        with pytest.raises(openai.BadRequestError, match=f"structured_outputs: .*{cause}"):
            body = {"structured_outputs": given}
            client.chat.completions.create(model="tiny", messages=HELLO, extra_body=body)


@pytest.mark.slow
def test_a_job_whose_environment_is_on_the_client_trains_with_masks_that_never_leave_it(service):
    rollout = {"max_tokens": 6, "tasks_per_step": 2, "group_size": 4, "regex": "[a-zA-Z]{3}"}
    job = service.client().submit(model="tiny", env=Twice, data=TASKS, rollout=rollout, steps=1)
    assert job.attach(quiet=True)["state"] == "finished", "".join(job.logs())
    run = service.run_of(job)
    assert run.metrics[0]["logprob_gap"] < 1e-5
    assert {len(turn["text"]) for episode in run.episodes(1) for turn in episode["turns"]} == {3}


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_reward_model_writes_no_text(service, rank):
    key, pairs = service.user(), [{"prompt": "Pet?", "chosen": "A cat.", "rejected": "No"}]
    model = {"name": "tiny", "lora_rank": rank}
    job = etude.Client(service.url, key).submit(
        model=model, env="chat", data=pairs, algorithm="reward", steps=1
    )
    assert job.wait()["state"] == "finished"
    chat = openai.OpenAI(base_url=f"{service.url}/v1", api_key=key).chat.completions
    for _ in range(2):
        with pytest.raises(openai.BadRequestError, match="is a reward model"):
            chat.create(model=f"job:{job.id}", messages=HELLO)
