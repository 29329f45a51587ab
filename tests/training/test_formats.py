"""Whole runs under an output format or a thinking budget."""

import json
from statistics import fmean

import jsonschema
import pydantic
import pytest

import etude
from etude.algorithms.traces import Trace, weigh
from etude.core.episode import Episode
from tests.rollout.test_proxy_apis import Messages
from tests.sampler.test_formats import SCHEMA, WORDS
from tests.training.toys import TASKS, Twice

SMALL = {"tasks_per_step": 2, "group_size": 3}
OPENED = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "<think>"}]


def test_a_policy_learns_among_its_choices_and_is_evaluated_among_them(train):
    def dog(reply):
        assert reply in WORDS
        return float(reply == "dog")

    run = train(env=dog, rollout={"choice": WORDS}, steps=6, eval_data=[{"prompt": "Hi"}])
    rewards = [row["reward"] for row in run.metrics]
    assert fmean(rewards[-2:]) > 0.8 > 0.5 > rewards[0] and run.evals[-1]["reward"] == 1
    assert all((row["logprob_gap"] or 0) < 1e-5 for row in run.metrics)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_reference_and_top_p_use_the_same_masks_at_every_turn(train, workers):
    rollout = SMALL | {"json_schema": SCHEMA, "max_tokens": 70, "top_p": 0.9, "workers": workers}
    run = train(env=Twice, rollout=rollout, algorithm={"kl_weight": 0.1}, steps=1)
    assert run.metrics[0]["kl"] < 1e-8 and run.metrics[0]["logprob_gap"] < 1e-5
    turns = [turn for episode in run.episodes(1) for turn in episode["turns"]]
    assert len(turns) == 12 and not any("masks" in turn for turn in turns)
    for turn in turns:
        jsonschema.validate(json.loads(turn["text"]), SCHEMA)


def test_forced_tokens_are_neither_trained_nor_counted(train):
    class Thinks(etude.Env):
        def reset(self, task):
            return OPENED

        async def step(self, action):
            judged = await self.ask("judge", "Good?", max_tokens=8)
            return etude.Step(reward=len(action.raw), done=True, info={"judged": judged})

    def loss(scores, inputs):
        seen.append((len(scores.logprobs), float(inputs["weights"][0])))
        return (scores.logprobs * inputs["weights"]).sum()

    seen, rollout = [], SMALL | {"thinking_budget": 4, "max_tokens": 30, "choice": WORDS}
    settings = {"roles": {"judge": "default"}, "algorithm": {"loss": loss}, "steps": 1}
    run = train(env=Thinks, rollout=rollout, **settings)
    assert run.metrics[0]["logprob_gap"] < 1e-5
    episodes = [Episode.from_record(record, "agent", run.path) for record in run.episodes(1)]
    turns = [episode.turns[0] for episode in episodes]
    assert all(turn.text in WORDS and turn.info["judged"] not in WORDS for turn in turns)
    sizes = [turn.end - turn.start - len("\n</think>\n") for turn in turns]  # "\n\n" is one token
    assert sorted(seen) == [(size, pytest.approx(1 / sum(sizes))) for size in sorted(sizes)]
    (trace,) = weigh([[Trace.of(episodes[0], "agent")]], "token", 30)
    start, end = (turns[0].start + offset for offset in turns[0].info["thinking_forced"])
    assert set(range(turns[0].start, turns[0].end)) - {*trace.branches[0].targets} == {
        *range(start, end)
    }


class Pet(pydantic.BaseModel):
    kind: str = pydantic.Field(pattern="^(cat|dog)$")
    tame: bool


def test_an_agent_asks_for_a_format_at_each_turn_through_the_official_clients(train):
    async def agent(task, episode):
        client, messages, asked = episode.client(), Messages(episode).client.messages, task.messages
        chat = client.chat.completions
        pets = [
            (await chat.parse(model="etude", messages=asked, response_format=Pet)).choices[0],
            await client.responses.parse(model="etude", input=asked, text_format=Pet),
        ]
        schema = {"format": {"type": "json_schema", "schema": Pet.model_json_schema()}}
        schema["format"]["schema"]["additionalProperties"] = False
        reply = await messages.create(
            model="etude", max_tokens=40, messages=asked, output_config=schema
        )
        pets = [pets[0].message.parsed, pets[1].output_parsed]
        pets.append(Pet.model_validate_json(reply.content[0].text))
        body = {"structured_outputs": {"regex": "[xy]{2}"}}
        reply = await chat.create(model="etude", messages=asked, extra_body=body)
        assert set(reply.choices[0].message.content) <= {"x", "y"}
        assert (await episode.reply(asked, choice=["left"]))["content"] == "left"
        assert (await episode.reply(asked))["content"] in WORDS
        return sum(pet.tame for pet in pets)

    run = train(env=agent, data=TASKS, rollout=SMALL | {"max_tokens": 40, "choice": WORDS}, steps=1)
    assert [episode["error"] for episode in run.episodes(1)] == [None] * 6
    assert run.metrics[0]["logprob_gap"] < 1e-5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout": {"regex": "("}}, "rollout.regex cannot be used: a regex"),
        ({"rollout": {"regex": "a", "choice": ["a"]}}, "rollout.regex and rollout.choice"),
        ({"rollout": {"thinking_budget": 6}}, "no room for an answer"),
        (
            {"rollout": {"regex": "a", "thinking_budget": 2}, "sampler": {"backend": "vllm"}},
            "needs the built-in sampler",
        ),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused(train, settings, message):
    with pytest.raises(etude.InputError, match=message):
        train(**settings)


@pytest.mark.cluster
def test_masks_go_from_a_sampler_on_ray_to_a_learner_there(train):
    cluster = {"address": "local", "placement": "disaggregated"}
    run = train(rollout=SMALL | {"regex": "[a-zA-Z]{3}"}, cluster=cluster, steps=1)
    assert run.metrics[0]["logprob_gap"] < 1e-5
    assert {len(episode["turns"][0]["text"]) for episode in run.episodes(1)} == {3}
