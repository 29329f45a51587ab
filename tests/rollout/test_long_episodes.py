"""Episodes that outgrow their context, and go on after `Env.on_context_full` has cut it."""

import json

import pytest
from transformers import AutoTokenizer

import etude
from etude.chat.template import ChatTemplate
from etude.core.conversation import DROPPED, SUMMARY_HEADING, SUMMARY_INSTRUCTION
from etude.core.engines import Sample, SamplingParams
from etude.dashboard.pages import PageCache, Pages
from etude.dashboard.registry import RunRegistry
from etude.rollout.config import RolloutConfig
from etude.rollout.context import RolloutContext
from etude.rollout.event_loop import EventLoopThread
from etude.rollout.groups import play_groups
from etude.rollout.policies.model import ModelPolicy
from etude.runs.examples import write_examples
from etude.runs.folder import RunFolder
from etude.system.files import write_lines
from tests.envs.grading import call, graded, read_rows
from tests.tiny import make_tokenizer, plain_scores, real_template, stock

TOKENIZER = make_tokenizer()


class Long(etude.Env):
    """Eight turns, each with 40 characters of news. The reward reads the whole conversation."""

    def step(self, action):
        news = sum(m["content"].startswith("News") for m in action.messages)
        if news < 7:
            return etude.Step(f"News {news}".ljust(40, "."), info={"news": news})
        return etude.Step(reward=1 + sum(map(ord, action.text)) % 10, done=True)


class Drops(Long):
    def on_context_full(self, conversation):
        return conversation.drop_turns()


class Summarises(Long):
    async def on_context_full(self, conversation):
        return await conversation.summarize("Sum up.")


class Writer:
    """A sampler that gives a summary when it is asked for one, and else always says the same."""

    def __init__(self, tokenizer, says, summary):
        self.tokenizer, self.says, self.summary = tokenizer, says, summary

    async def sample(self, requests):
        (request,) = requests
        asked = self.tokenizer.decode(request.context)
        text = self.summary if "Sum up." in asked or SUMMARY_INSTRUCTION in asked else self.says
        whole = [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]
        tokens = whole[: request.sampling.max_tokens]
        finish = "stop" if tokens == whole else "length"
        size = len(tokens)
        return [Sample(tokens=tokens, logprobs=[0.0] * size, versions=[0] * size, finish=finish)]


def play(env, limit=260, says="Yes.", summary="So far.", tokenizer=TOKENIZER, max_tokens=20):
    policy = ModelPolicy(ChatTemplate(tokenizer), Writer(tokenizer, says, summary), limit)
    sampling = SamplingParams(max_tokens)
    ctx = RolloutContext(env, env, lambda role: (role, policy), RolloutConfig(), sampling)
    with EventLoopThread(60) as loop:
        ((episode,),) = loop.wait(loop.submit(play_groups(ctx, [etude.Task(0, "Go.")], 1, 0)))
    return episode


def prompts(episode, role="agent"):
    turns = [turn for turn in episode.turns if turn.role == role]
    return [TOKENIZER.decode(episode.branches[turn.branch][: turn.start]) for turn in turns]


def shown(episode, role="agent"):
    """The messages of each turn's prompt, as the manual says to work them out from a record."""
    history, view, since = episode.conversations[role], [], 0
    for turn in (turn for turn in episode.turns if turn.role == role):
        if "context_cut" in turn.info:
            view = [history[m] if isinstance(m, int) else m for m in turn.info["context_cut"]]
            since = turn.message
        yield view + history[since : turn.message]


def check_prompts(episode, role="agent"):
    template = ChatTemplate(TOKENIZER)
    rendered = [template.render(messages, episode.tools) for messages in shown(episode, role)]
    assert prompts(episode, role) == rendered


def test_dropping_turns_lets_an_episode_finish_that_the_context_would_end():
    ended, episode = play(Long), play(Drops)
    assert ended.truncated and len(ended.turns) == 4 and ended.metrics == {}
    assert not episode.truncated and episode.reward > 0 and len(episode.turns) == 8
    assert [m["content"][:6] for m in episode.messages[2::2]] == [f"News {i}" for i in range(7)]
    last = prompts(episode)[-1]
    assert "Go." in last and "News 3" not in last and all(f"News {i}" in last for i in (4, 5, 6))
    assert episode.turns[-2].info == {"context_cut": [0, 9, 10, 11, 12], "news": 6}
    assert len(episode.branches) == 1 + episode.metrics["context_cuts"] == 3
    assert all(turn.start + 20 <= 260 for turn in episode.turns)
    check_prompts(episode)


def test_a_summary_is_a_turn_that_replaces_the_last_summary_and_uses_up_no_turn():
    episode = play(Summarises, 300)
    summaries = [turn for turn in episode.turns if turn.info.get("context_summary")]
    assert len(summaries) > 1 and len(episode.turns) == 8 + len(summaries)
    assert not episode.truncated and episode.reward > 0
    for turn in summaries:
        asked, answer = episode.messages[turn.message - 1 : turn.message + 1]
        assert (asked["content"], answer["content"]) == ("Sum up.", "So far.")
        assert turn.end - turn.start == len(turn.logprobs) == 8
    last = prompts(episode)[-1]
    assert f"Go.\n\n{SUMMARY_HEADING}\nSo far.<" in last and last.count("So far.") == 1
    assert "News 0" not in last and "News 6" in last
    check_prompts(episode)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_1", "gemma"])
def test_real_templates_take_a_summary_after_a_message_of_the_user(name):
    tokenizer = make_tokenizer(real_template(name))
    opening = play(Long, 9999, tokenizer=tokenizer).turns[4].start
    episode = play(Summarises, opening + 40, tokenizer=tokenizer)
    assert episode.error is None and episode.reward > 0 and episode.metrics["context_cuts"]


class Reads(etude.Env):
    size, keep = 300, 2

    def tools(self):
        return [self.read]

    def read(self):
        return "x" * self.size

    def step(self, action):
        return etude.Step(reward=-1, done=True)

    def on_context_full(self, conversation):
        return conversation.drop_results(self.keep)


def test_old_results_are_blanked_and_their_calls_stay():
    episode = play(Reads, 2400, call("read"), max_tokens=80)
    last = prompts(episode)[-1]
    assert len(episode.turns) == 8 and last.count("x" * 300) + last.count(DROPPED) == 7
    assert 0 < last.rindex(DROPPED) < last.index("x" * 300)
    assert [m["content"] for m in episode.messages if m["role"] == "tool"] == ["x" * 300] * 8
    check_prompts(episode)


def test_a_huge_result_that_is_dropped_unseen_is_not_stored_whole():
    huge = type("Huge", (Reads,), {"size": 200_000, "keep": 0})
    episode = play(huge, 2400, call("read"), max_tokens=80)
    assert len(episode.turns) == 8 and "xx" not in prompts(episode)[-1]
    assert episode.messages[2]["content"].endswith("x\n[100,000 more characters]")


@pytest.mark.parametrize(
    "cut",
    [
        lambda conversation: None,
        lambda conversation: conversation.messages,
        lambda conversation: [*conversation.messages, {"role": "user", "content": "Hurry."}],
        lambda conversation: conversation.drop_results(),
    ],
)
@pytest.mark.parametrize("limit", [260, 285])
def test_a_cut_that_frees_no_room_ends_the_episode_as_if_there_were_none(cut, limit):
    class Ends(Long):
        def on_limit(self, limit):
            return -2.0 if limit == "context" else 0.0

    class Tries(Ends):
        def on_context_full(self, conversation):
            return cut(conversation)

    expected, episode = play(Ends, limit), play(Tries, limit)
    assert episode.metrics.pop("context_cuts") == 0
    assert episode.turns[-1].finish == ("stop" if limit == 260 else "length")
    assert episode == expected and episode.truncated and episode.reward == -2


def test_an_episode_that_ends_on_a_summary_keeps_it_and_is_charged_as_one_that_kept_calling():
    class Growing(Reads):
        def read(self):
            self.size *= 3
            return super().read()

        def on_context_full(self, conversation):
            return conversation.summarize()

    episode = play(Growing, 3000, call("read"), max_tokens=80)
    assert episode.truncated and episode.turns[-1].info["context_summary"]
    assert (episode.reward, episode.reply) == (-1, "")


def test_a_hook_may_write_its_own_messages_and_cannot_change_the_record():
    class Own(Long):
        def on_context_full(self, conversation):
            conversation.messages[-1]["content"] = "Carry on."
            return conversation.messages[-1:]

    episode = play(Own)
    assert episode.reward > 0 and "Carry on." not in json.dumps(episode.messages)
    assert episode.turns[4].info["context_cut"] == [{"role": "user", "content": "Carry on."}]
    check_prompts(episode)


@pytest.mark.parametrize(
    ("cut", "error"),
    [
        (lambda conversation: "Shorter.", "on_context_full must return messages or None"),
        (lambda conversation: [], "on_context_full must return messages or None"),
        (lambda conversation: [{"role": "boss", "content": ""}], "role is 'boss'"),
        (lambda conversation: conversation.drop_turns(0), "keep must be a whole number"),
    ],
)
def test_a_faulty_hook_is_named(cut, error):
    episode = play(type("Faulty", (Long,), {"on_context_full": staticmethod(cut)}))
    assert episode.reward is None and error in episode.error


def test_worked_examples_and_a_prefill_outlast_a_cut():
    example = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Yes."}]

    class Primed(Summarises):
        def reset(self, task):
            return [*example, *task.messages]

        def step(self, action):
            step = super().step(action)
            news = [{"role": "user", "content": step.observation}]
            prefill = {"role": "assistant", "content": "Oh: "}
            return step if step.done else etude.Step([*news, prefill])

    episode = play(Primed, 380)
    turns = [turn for turn in episode.turns if "context_summary" not in turn.info]
    assert episode.metrics["context_cuts"] and len(turns) == 8
    assert [episode.messages[turn.message]["content"] for turn in turns[1:]] == ["Oh: Yes."] * 7
    assert not any(message["content"] == "Oh: " for message in episode.messages)
    assert prompts(episode)[-1].endswith("Oh: ") and all("Hi." in p for p in prompts(episode))


def test_roles_that_act_at_once_are_each_cut_in_their_own_way():
    class Pair(etude.Env):
        roles, turns = ("left", "right"), 0

        def reset(self, task):
            return etude.Step("Go.", next_role=self.roles)

        def step(self, action):
            self.turns += 1
            news = {role: f"{role} {self.turns}".ljust(40, ".") for role in self.roles}
            return etude.Step(observations=news, reward=1, done=self.turns == 8)

        def on_context_full(self, conversation):
            if conversation.role == "left":
                return conversation.drop_turns()
            return conversation.summarize("Sum up.")

    episode = play(Pair, 300)
    assert episode.rewards == {"left": 8, "right": 8} and not episode.truncated
    assert {turn.role for turn in episode.turns if "context_summary" in turn.info} == {"right"}
    for role in Pair.roles:
        check_prompts(episode, role)


def test_recorded_replies_that_run_out_cut_nothing(tmp_path):
    (episode,) = graded(tmp_path, f"{__file__}:Drops", [{"prompt": "Go.", "replies": ["a"] * 4}])
    assert episode.truncated and episode.metrics == {"context_cuts": 0}


def test_episodes_are_written_for_sft_with_each_reply_once_and_in_its_own_context(tmp_path):
    episode, folder = play(Summarises, 300), RunFolder(tmp_path)
    folder.episodes_file(1).parent.mkdir(parents=True, exist_ok=True)
    folder.note()
    write_lines(folder.episodes_file(1), [{"step": 1, **episode.record()}])
    write_lines(folder.metrics_file, [{"step": 1, "reward": episode.reward}])
    write_examples(folder, tmp_path / "best.jsonl", None, 1)
    taught = [
        ChatTemplate(TOKENIZER).render(row["messages"][:i])
        for row in read_rows(tmp_path / "best.jsonl")
        for i, message in enumerate(row["messages"])
        if message.get("weight")
    ]
    assert taught == prompts(episode)


def train(tiny, folder, env, **rollout):
    rollout |= {"max_tokens": 8, "max_context": 320, "tasks_per_step": 1, "group_size": 3}
    settings = {"steps": 2, "optimizer": {"lr": 1e-2}, "deterministic": True, "quiet": True}
    data = [{"prompt": "Go."}]
    return etude.train(model=tiny(), env=env, data=data, rollout=rollout, out=folder, **settings)


@pytest.mark.parametrize("env", [Drops, Summarises])
def test_each_reply_is_trained_in_the_context_that_it_was_sampled_in(tiny, tmp_path, env):
    run = train(tiny, tmp_path / "run", env)
    for row in run.metrics:
        assert row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 and row["env/context_cuts"] >= 1
    net, tokenizer = stock(tiny()), AutoTokenizer.from_pretrained(tiny())
    records = run.episodes(1)
    for record in records:
        assert record["reward"] > 0 and len(record["branches"]) > 1
        assert "News 0" not in tokenizer.decode(record["branches"][-1])
        for turn in record["turns"]:
            tokens = record["branches"][turn["branch"]][: turn["end"]]
            logprobs, _ = plain_scores(net, tokens, range(turn["start"], turn["end"]))
            assert logprobs.tolist() == pytest.approx(turn["logprobs"], abs=1e-4)
            assert turn["trained"] and turn["advantage"] is not None

    page = Pages(RunRegistry.under(tmp_path), PageCache()).episode("run", 1, False, 0)
    (thread,) = page["threads"]
    turns = [message["turn"] for message in thread["messages"] if message["turn"]]
    assert [turn["info"] for turn in turns] == [turn["info"] for turn in records[0]["turns"]]
    assert any("context_summary" in turn["info"] for turn in turns) == (env is Summarises)


@pytest.mark.slow
def test_rollout_workers_cut_as_the_trainers_own_process_does(tiny, tmp_path):
    here = train(tiny, tmp_path / "here", Summarises)
    there = train(tiny, tmp_path / "there", Summarises, workers=1)
    assert there.episodes(2) == here.episodes(2) and there.metrics[1]["env/context_cuts"] >= 1
