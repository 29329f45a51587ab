import asyncio
import math
import sys
import threading
import time

import httpx
import pytest

import etude
from etude.rollout.config import RolloutConfig
from etude.rollout.context import RolloutContext
from etude.rollout.event_loop import EventLoopThread
from etude.rollout.groups import play_groups
from etude.rollout.policies.scripted import TextPolicy


def play(env, replies=("x",) * 9, tasks=1, size=1, system_prompt=None, **config):
    """Each role says `replies` in order; a judge says what it was asked, in capitals."""

    async def speak(messages, tools):
        return replies[sum(message["role"] == "assistant" for message in messages)]

    async def judge(messages, tools):
        await asyncio.sleep(0.3)
        return messages[-1]["content"].upper()

    def policy_for_role(role):
        return role, TextPolicy(judge if role == "judge" else speak)

    ctx = RolloutContext(
        env, env, policy_for_role, RolloutConfig(**config), system_prompt=system_prompt
    )
    rows = [etude.Task(i, "go", row={"seen": [], "lock": threading.Lock()}) for i in range(tasks)]
    with EventLoopThread(config.get("timeout", 60)) as background:
        groups = background.wait(background.submit(play_groups(ctx, rows, size, 0)))
    episodes = [episode for group in groups for episode in group]
    return episodes[0] if len(episodes) == 1 else episodes


class Guess(etude.Env):
    def step(self, action):
        won = action.text == "3"
        return etude.Step(
            "No.",
            reward=1 if won else -0.25,
            done=won,
            metrics={"won": won},
            info={"said": action.text},
        )


class AsyncGuess(Guess):
    async def reset(self, task):
        return "go"

    async def step(self, action):
        return super().step(action)


@pytest.mark.parametrize("env", [Guess, AsyncGuess])
def test_rewards_add_up_over_turns(env):
    episode = play(env, ["1", "2", "3"], system_prompt="Play.")
    assert [turn.reward for turn in episode.turns] == [-0.25, -0.25, 1]
    assert (episode.reward, episode.truncated, episode.metrics) == (0.5, False, {"won": 1})
    assert [m["content"] for m in episode.messages][:5] == ["Play.", "go", "1", "No.", "2"]
    assert episode.turns[1].info == {"said": "2"}


@pytest.mark.parametrize(("rule", "reward"), [("keep", -0.5), ("zero", 0), ("unscored", None)])
def test_running_out_of_turns_is_truncation(rule, reward):
    episode = play(Guess, max_turns=2, on_truncation=rule)
    assert (episode.reward, episode.truncated, len(episode.turns)) == (reward, True, 2)


def test_tools_are_run_and_answered_and_step_sees_only_the_last_reply():
    class Sums(etude.Env):
        def tools(self):
            async def divide(a: int, b: int) -> dict:
                return {"result": a / b}

            return [divide]

        def step(self, action):
            return etude.Step(reward=action.text == "2", done=True)

    call = '<tool_call>{"name": "divide", "arguments": {"a": 6, "b": %s}}</tool_call>'
    episode = play(Sums, [call % 3 + call % 0, call % "{", "2"])
    results = [m["content"] for m in episode.messages if m["role"] == "tool"]
    assert results[:2] == ['{"result": 2.0}', "Error: ZeroDivisionError: division by zero"]
    assert results[2].startswith("Error: the call is not valid JSON")
    assert [(t.tool_calls, t.tool_errors) for t in episode.turns] == [(2, 1), (1, 1), (0, 0)]
    assert episode.reward == 1


@pytest.mark.parametrize(
    ("result", "error"),
    [
        (lambda: etude.Step(reward=None, done=True), None),
        (lambda: etude.Step(reward=math.nan, done=True), "the reward was nan"),
        (lambda: etude.Step(reward=math.inf, done=True), "the reward was inf"),
        (lambda: etude.Step(reward="1", done=True), "must be a number or None"),
        (lambda: 1.0, "must return an etude.Step"),
        (lambda: etude.Step(reward=1), "shown nothing new"),
        (lambda: 1 / 0, "ZeroDivisionError: division by zero (test_machine.py, line"),
        (lambda: next(iter(())), "StopIteration"),
        (lambda: sys.exit(0), "SystemExit"),
    ],
)
def test_a_fault_is_unscored_not_zero_and_the_environment_is_closed(result, error):
    closed = []

    class Faulty(etude.Env):
        def step(self, action):
            return result()

        def close(self):
            closed.append(True)

    episode = play(Faulty)
    assert episode.reward is None and closed == [True]
    assert episode.error is None if error is None else error in episode.error


def test_hundreds_of_blocking_environments_are_in_flight_at_once_each_on_one_thread():
    everyone = threading.Barrier(400)

    class Waits(etude.Env):
        def __init__(self):
            self.thread = threading.current_thread()

        def step(self, action):
            everyone.wait(timeout=60)
            return etude.Step(reward=self.thread is threading.current_thread(), done=True)

    assert [episode.reward for episode in play(Waits, tasks=50, size=8)] == [1] * 400


def test_no_more_than_the_limit_are_in_flight():
    now, seen = set(), []

    class Counts(etude.Env):
        async def step(self, action):
            now.add(self)
            await asyncio.sleep(0.02)
            seen.append(len(now))
            now.remove(self)
            return etude.Step(done=True)

    play(Counts, tasks=10, size=2, concurrency=4)
    assert len(seen) == 20 and max(seen) <= 4


def test_an_environment_that_never_returns_costs_only_its_own_episode():
    release = threading.Event()

    class Stuck(etude.Env):
        def reset(self, task):
            if task.id == 0:
                release.wait()
            return "go"

        def step(self, action):
            return etude.Step(reward=1, done=True)

    episodes = play(Stuck, tasks=3, timeout=1.5)
    release.set()
    assert [episode.reward for episode in episodes] == [None, 1, 1]
    assert episodes[0].error == "reset took over 1.5 s (rollout.timeout)"


def test_async_code_that_blocks_the_loop_is_named():
    class Blocks(etude.Env):
        async def step(self, action):
            time.sleep(4)

    with pytest.raises(etude.RunError, match=r"blocked every episode .* in step \(test_machine"):
        play(Blocks, timeout=0.5)


def test_two_roles_see_their_own_observations_and_get_their_own_rewards():
    class Duel(etude.Env):
        roles = ("left", "right")

        def reset(self, task):
            return etude.Step(observations={"left": "for left", "right": "for right"})

        def step(self, action):
            if action.role == "left":
                return etude.Step(f"left said {action.text}", reward=0.5, next_role="right")
            return etude.Step(rewards={"left": -1, "right": 1}, done=True)

    episode = play(Duel)
    assert episode.rewards == {"left": -0.5, "right": 1} and episode.reward == -0.5
    assert [(turn.role, turn.reward) for turn in episode.turns] == [("left", -0.5), ("right", 1)]
    seen = {role: [m["content"] for m in said] for role, said in episode.conversations.items()}
    assert seen == {"left": ["for left", "x"], "right": ["for right", "left said x", "x"]}


def test_a_system_prompt_does_not_erase_what_tells_roles_apart():
    class Market(etude.Env):
        roles = ("seller", "buyer")

        def reset(self, task):
            return [{"role": "system", "content": "You sell."}, *task.messages]

        def step(self, action):
            return etude.Step(done=True)

    assert (
        play(Market, system_prompt="Be brief.").messages[0]["content"] == "Be brief.\n\nYou sell."
    )


def test_an_environments_own_cancellation_is_its_own_fault():
    class Cancels(etude.Env):
        async def step(self, action):
            waiting = asyncio.ensure_future(asyncio.sleep(9))
            waiting.cancel()
            await waiting

    assert "awaited something that was cancelled" in play(Cancels).error


def test_an_undeclared_role_is_refused():
    class Typo(etude.Env):
        def step(self, action):
            return etude.Step("hi", next_role="agnet")

    with pytest.raises(etude.InputError, match="Did you mean 'agent'"):
        play(Typo)


def test_asking_a_judge_is_not_a_turn_and_is_not_on_the_environments_clock():
    class Judged(etude.Env):
        async def step(self, action):
            verdicts = [await self.ask("judge", action.text) for _ in range(4)]
            return etude.Step(reward=verdicts.count("X"), done=True)

    episode = play(Judged, timeout=1.0)
    assert (episode.reward, len(episode.turns)) == (4, 1)


@pytest.mark.parametrize(
    ("score", "rewards"),
    [
        (lambda n: range(n), [0, 1, 2]),
        (lambda n: [1, None, 0], [1, None, 0]),
        (lambda n: [1], [None] * 3),
    ],
)
def test_a_group_can_be_scored_as_a_whole(score, rewards):
    class Ranked(etude.Env):
        def step(self, action):
            return etude.Step(reward=9, done=True)

        def score_group(self, episodes, task):
            assert [(episode.reply, episode.reward) for episode in episodes] == [("x", 9)] * 3
            return score(len(episodes))

    assert [episode.reward for episode in play(Ranked, size=3)] == rewards


def test_an_episode_cannot_change_anothers_task():
    class Scribbles(etude.Env):
        def reset(self, task):
            task["seen"].append(1)
            self.seen = task["seen"]
            return "go"

        def step(self, action):
            return etude.Step(reward=len(self.seen), done=True)

    assert [episode.reward for episode in play(Scribbles, size=3)] == [1, 1, 1]


def test_a_reply_that_the_environment_begins_is_continued_in_one_message():
    def begun(text):
        return [{"role": "user", "content": text}, {"role": "assistant", "content": "It is "}]

    class Begins(etude.Env):
        def reset(self, task):
            return begun("Guess.")

        def step(self, action):
            won = action.text == "It is 3"
            return etude.Step(None if won else begun("No."), float(won), won)

    class Plays(etude.Env):
        async def play(self, task, episode):
            return float((await episode.reply(begun("Guess.")))["content"] == "It is 2")

    episode = play(Begins, ["", "2", "It is 3"])
    assert [m["content"] for m in episode.messages] == ["Guess.", "It is 2", "No.", "It is 3"]
    assert episode.reward == 1 and [turn.message for turn in episode.turns] == [1, 3]
    episode = play(Plays, ["", "2"])
    assert episode.reward == 1 and [m["content"] for m in episode.messages] == ["Guess.", "It is 2"]


def test_a_wrappers_hooks_edit_the_first_roles_prompt_and_amend_the_episode():
    class Hooks:
        def edit_prompt(self, messages):
            messages[-1] = messages[-1] | {"content": "Edited."}

        async def finish(self, episode, replay):
            episode.metrics["can_replay"] = replay is not None

    class Steps(etude.Env):
        _hooks = Hooks()

        def step(self, action):
            return etude.Step(done=True)

    class Plays(Steps):
        async def play(self, task, episode):
            await episode.reply(task.messages)
            await episode.reply("Hi", role="judge")
            return 0

    for env in (Steps, Plays):
        episode = play(env, system_prompt="Play.")
        assert [m["content"] for m in episode.messages] == ["Play.", "Edited.", "x"]
        assert episode.metrics == {"can_replay": False}
    assert episode.conversations["judge"][0]["content"] == "Hi"


def test_a_limit_is_known_by_its_type_or_its_status_and_never_by_its_text():
    def ended_by(make_error):
        class Plays(etude.Env):
            async def play(self, task, episode):
                await episode.reply("One")
                try:
                    await episode.reply("Two")
                except etude.ContextFull as error:
                    limit = error
                raise make_error(limit)

        episode = play(Plays, max_turns=1)
        return episode.reward, episode.truncated

    def http_error(status):
        response = httpx.Response(status, request=httpx.Request("POST", "http://127.0.0.1"))
        return httpx.HTTPStatusError("No.", request=response.request, response=response)

    assert ended_by(lambda limit: ExceptionGroup("both", [KeyError(), limit])) == (0, True)
    assert ended_by(lambda _: http_error(400)) == (0, True)
    assert ended_by(lambda _: http_error(500)) == (None, False)
    assert ended_by(lambda limit: RuntimeError(str(limit))) == (None, False)
