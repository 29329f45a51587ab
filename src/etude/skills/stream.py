"""The curator's environment. Each of its tasks is a whole rollout of the wrapped one's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

from etude.core.env import Env, Step
from etude.core.episode import Episode, thread_name
from etude.core.errors import EtudeError
from etude.core.policy import ContextFull, Reply, ToolSchema, count_tokens
from etude.core.seeds import derive_seed
from etude.core.task import Message, Task
from etude.graders.judge import Judge
from etude.rollout.episode import EpisodeRunner
from etude.rollout.groups import score_group
from etude.rollout.live import LiveEpisode
from etude.rollout.transcript import Transcript
from etude.skills.briefing import Briefing, as_prompt
from etude.skills.config import CURATOR, EXECUTOR, JUDGE, SkillsConfig
from etude.skills.curator import TRIES, Attempt, Review, review
from etude.skills.grouping import tasks_of
from etude.skills.library import Library
from etude.skills.search import Finder
from etude.skills.tally import Tally
from etude.system.text import BYTES_A_TOKEN

CRITERION = (
    "The task is an agent's attempt, and the reply is the skills that were written from it. Good "
    "skills are true to the attempt, short, easy to act on, and useful for related tasks."
)


class Curation(Env):
    """A subclass is made for each wrapped environment."""

    roles = (CURATOR,)
    config: ClassVar[SkillsConfig]
    inner: ClassVar[type[Env]]
    make_inner: ClassVar[Callable[[], Env]]
    lasting: ClassVar[Library | None] = None
    """A library to add to, in place of a new one for each episode."""

    def validate(self, tasks: Sequence[Task]) -> None:
        if self.inner.validate is not Env.validate:
            type(self).make_inner().validate([own for task in tasks for own in tasks_of(task)])

    async def play(self, task: Task, episode: LiveEpisode) -> Step:
        config, tasks = self.config, tasks_of(task)
        self.episode, self.tally, self.threads = episode, Tally(), 0
        self.library = self.lasting or Library(Finder(config))
        limits = episode.ctx.config.model_copy(update={"max_turns": TRIES * len(tasks)})
        own = replace(episode.ctx, config=limits, system_prompt=None)
        self.transcript = Transcript(own, episode.record, episode.seed)
        with self.waiting():  # each call of the wrapped environment has its own deadline
            for i, one in enumerate(tasks, 1):
                # A group's executors share their luck, so that its rewards differ by the curator.
                attempt = await self._execute(one, derive_seed(task.id, i))
                if attempt and (i < len(tasks) or self.lasting):  # no reward follows the last
                    await self._curate(attempt)
        parts = {k: v for k, v in self.tally.parts().items() if k != JUDGE or config.judge_weight}
        metrics = parts | self.tally.figures() | {"library_skills": len(self.library.skills())}
        return Step(reward=self.tally.reward(config), metrics=metrics)

    async def _execute(self, task: Task, seed: int) -> Attempt | None:
        config, outer, briefing = (
            self.config,
            self.episode.ctx,
            Briefing(self.library, self.config.characters),
        )

        def make() -> Env:
            env = type(self).make_inner()
            env._brief = briefing
            return env

        sampling = replace(
            outer.sampling,
            max_tokens=config.executor_max_tokens or outer.sampling.max_tokens,
            temperature=config.executor_temperature,
        )
        ctx = replace(
            outer,
            make_env=make,
            env_class=self.inner,
            policy_for_role=lambda role: outer.policy_for_role(
                EXECUTOR if role == self.inner.roles[0] else role
            ),
            config=outer.config.model_copy(update={"on_truncation": "keep"}),
            sampling=sampling,
        )
        played = await EpisodeRunner(ctx, task.copy(), seed).play()
        if self.inner.score_group is not Env.score_group and not played.error:
            await score_group(replace(ctx, make_env=type(self).make_inner), [played], task, seed)
        self._log(played)
        # Skills that leave no room for a reply are the curator's doing, and must cost it.
        crowded = played.skipped and bool(briefing.skills)
        if played.reward is None and not crowded and not self.lasting:
            raise EtudeError(f"its task {task.id} went unscored ({played.error or 'no reward'})")
        own = [turn for turn in played.turns if turn.role == played.role]
        solving = outer.config.solved
        self.tally.solved.append(played.reward is not None and played.reward >= solving)
        self.tally.steps.append(len(own))
        if not (own or crowded) or (played.error and not crowded):
            return None
        asked = {"role": "user", "content": briefing.task or ""}
        rest = played.messages[own[0].message :] if own else []
        return Attempt(asked["content"], [asked, *rest], 0.0 if crowded else played.reward, solving)

    def _log(self, played: Episode) -> None:
        """Without its tokens, so that none can be trained."""
        record, first = self.episode.record, self.threads
        for turn in (turn for turn in played.turns if turn.role == played.role):
            self.threads = max(self.threads, (thread := first + turn.thread) + 1)
            seen = played.conversations[thread_name(turn.role, turn.thread)]
            record.conversations[thread_name(EXECUTOR, thread)] = seen
            bare = replace(turn, branch=0, start=0, end=0, logprobs=[], versions=[])
            record.turns.append(replace(bare, role=EXECUTOR, thread=thread))

    async def _curate(self, attempt: Attempt) -> None:
        config, turns = self.config, []

        async def ask(messages: list[Message], tools: Sequence[ToolSchema]) -> Reply:
            exchange = await self.transcript.generate(CURATOR, messages, tools)
            turns.append(self.transcript.record(exchange))
            return exchange.reply

        try:
            reviews = await review(self.library, attempt, ask, config, TRIES if self.lasting else 1)
        except ContextFull as error:
            if not any(turn.role == CURATOR for turn in self.episode.record.turns):
                raise EtudeError(f"for the curator, {error}") from None
            self.episode.record.truncated = True
            return
        for turn, own in zip(turns, reviews, strict=True):
            turn.info, turn.tool_errors = {"edits": own.edits}, sum("error" in e for e in own.edits)
            self.tally.edits += own.edits
        self.tally.sizes.append(await self._sizes(last := reviews[-1]))
        if config.judge_weight and last.written:
            judged = as_prompt(last.written), Task(prompt=attempt.shown(config))
            self.tally.judged.append(await Judge(CRITERION, role=JUDGE).score(self, *judged))

    async def _sizes(self, last: Review) -> tuple[int, int]:
        text = "" if self.lasting else as_prompt(self.library.skills())
        held = await count_tokens(self.episode.ctx.policy_for_role(CURATOR)[1], text)
        if held is not None:
            return held, len(last.reply.context)
        read = sum(len(message["content"].encode(errors="replace")) for message in last.messages)
        return len(text.encode()) // BYTES_A_TOKEN, max(read // BYTES_A_TOKEN, 1)
