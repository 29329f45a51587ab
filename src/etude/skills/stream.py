"""The environment that trains a curator: a stream of related tasks for a frozen executor.

Each task is a whole rollout of the wrapped environment. After each, the curator edits the library
that the executor reads for the next.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, ClassVar

from etude.core.env import Env, Step
from etude.core.episode import Episode, thread_name
from etude.core.errors import EtudeError
from etude.core.policy import ChatPolicy, ContextFull, Reply, ToolSchema, count_tokens
from etude.core.seeds import derive_seed
from etude.core.task import Message, Task
from etude.graders.judge import Judge
from etude.rollout.episode import EpisodeRunner
from etude.rollout.groups import run_here
from etude.rollout.live import LiveEpisode
from etude.rollout.recorder import Recorder
from etude.rollout.transcript import Transcript
from etude.skills.briefing import Briefing, as_prompt
from etude.skills.config import CURATOR, EXECUTOR, JUDGE, SkillsConfig
from etude.skills.curator import TRIES, Attempt, Review, review
from etude.skills.grouping import tasks_of
from etude.skills.library import Library
from etude.skills.search import Retriever, embedder
from etude.skills.skill import Skill
from etude.system.text import BYTES_PER_TOKEN

CRITERION = (
    "The task is an agent's attempt, and the reply is the skills that were written from it. Good "
    "skills are true to the attempt, short, easy to act on, and useful for related tasks."
)
EDIT_METRICS = {"inserts": "insert_skill", "updates": "update_skill", "deletes": "delete_skill"}


@dataclass
class StreamStats:
    """What has happened in a stream, from which the curator's reward and metrics are computed."""

    solved: list[bool] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    """The executor's turns at each task."""
    edits: list[dict[str, Any]] = field(default_factory=list)
    judged: list[float] = field(default_factory=list)
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """After each turn of the curator's: the library's tokens, and those of the curator's input."""

    def forget_tasks(self) -> None:
        """Leave the tasks so far out of success and steps. The curator's calls still count."""
        self.solved.clear()
        self.steps.clear()

    def parts(self) -> dict[str, float]:
        """The four parts of the reward. With no calls, `valid` and `judge` are 0."""
        return {
            "success": _mean(self.solved[1:]),
            "valid": _mean(["error" not in edit for edit in self.edits]),
            "judge": _mean(self.judged),
            "compression": _mean([1 - library / prompt for library, prompt in self.sizes]),
        }

    def reward(self, config: SkillsConfig) -> float:
        """Only solved tasks earn. Invalid calls and a large library cost, and silence is free."""
        parts = self.parts()
        invalid = _mean(["error" in edit for edit in self.edits])
        size = _mean([library / prompt for library, prompt in self.sizes])
        earned = parts["success"] * (config.success_weight + config.judge_weight * parts["judge"])
        return earned - config.valid_weight * invalid - config.compression_weight * size

    def counts(self) -> dict[str, float]:
        """The metrics that are no part of the reward."""
        valid = Counter(edit["tool"] for edit in self.edits if "error" not in edit)
        return {name: valid[tool] for name, tool in EDIT_METRICS.items()} | {
            "invalid_calls": len(self.edits) - valid.total(),
            "first_success": _mean(self.solved[:1]),
            "executor_steps": _mean(self.steps),
            "library_tokens": self.sizes[-1][0] if self.sizes else 0,
        }


class Curation(Env):
    """The base of the classes that `with_curator` makes, one for each wrapped environment."""

    roles = (CURATOR,)
    config: ClassVar[SkillsConfig]
    inner: ClassVar[type[Env]]
    make_inner: ClassVar[Callable[[], Env]]
    persistent_library: ClassVar[Library | None] = None
    """A library to add to, in place of a new one for each episode."""

    def validate(self, tasks: Sequence[Task]) -> None:
        if self.inner.validate is not Env.validate:
            inner_tasks = [task for stream in tasks for task in tasks_of(stream)]
            type(self).make_inner().validate(inner_tasks)

    async def play(self, task: Task, episode: LiveEpisode) -> Step:
        config, tasks = self.config, tasks_of(task)
        self.episode = episode
        self.stats = StreamStats()
        self.executor_threads = 0
        self.library = self.persistent_library or Library(Retriever(config))
        limits = episode.ctx.config.model_copy(update={"max_turns": TRIES * len(tasks)})
        curator_ctx = replace(episode.ctx, config=limits, system_prompt=None)
        self.transcript = Transcript(Recorder(curator_ctx, episode.record), episode.seed)
        stale_skills: list[Skill] = []
        with self.waiting():  # each call of the wrapped environment has its own deadline
            for i, inner_task in enumerate(tasks, 1):
                # A group's executors share their seeds, so that its rewards differ by the curator.
                attempt = await self._execute(inner_task, derive_seed(task.id, i))
                if attempt and (i < len(tasks) or self.persistent_library):
                    await self._curate(attempt)  # in training, no reward would follow the last
                if i == 1 and task.row.get("stale"):
                    stale_skills = self.library.skills()
                    self.stats.forget_tasks()
        kept = self.library.skills()
        metrics = self.stats.parts() | self.stats.counts() | {"library_skills": len(kept)}
        if stale_skills:
            metrics["stale_kept"] = _mean([skill in kept for skill in stale_skills])
        if config.stale:
            metrics["stale_success" if task.row.get("stale") else "fresh_success"] = metrics[
                "success"
            ]
        if not config.judge_weight:
            del metrics["judge"]
        return Step(reward=self.stats.reward(config), metrics=metrics)

    async def _execute(self, task: Task, seed: int) -> Attempt | None:
        """Have the executor play a task. Returns None if the curator has nothing to learn from."""
        briefing = Briefing(self.library, self.config.characters)
        played = await self._play_inner(task, seed, briefing)
        self._log(played)
        # Skills that leave no room for a reply are the curator's doing, and must cost it.
        crowded = played.skipped and bool(briefing.skills)
        if played.reward is None and not crowded and not self.persistent_library:
            raise EtudeError(f"its task {task.id} went unscored ({played.error or 'no reward'})")
        turns = [turn for turn in played.turns if turn.role == played.role]
        threshold = self.episode.ctx.config.solved
        self.stats.solved.append(played.reward is not None and played.reward >= threshold)
        self.stats.steps.append(len(turns))
        if not crowded and (not turns or played.error):
            return None
        prompt = briefing.task or ""
        messages = [{"role": "user", "content": prompt}]
        if turns:
            messages += played.messages[turns[0].message :]
        return Attempt(prompt, messages, 0.0 if crowded else played.reward, threshold)

    async def _play_inner(self, task: Task, seed: int, briefing: Briefing) -> Episode:
        outer, make_inner = self.episode.ctx, type(self).make_inner

        def make_briefed() -> Env:
            env = make_inner()
            env._hooks = briefing
            return env

        def policy_for_role(role: str) -> tuple[str, ChatPolicy]:
            return outer.policy_for_role(EXECUTOR if role == self.inner.roles[0] else role)

        sampling = replace(
            outer.sampling,
            max_tokens=self.config.executor_max_tokens or outer.sampling.max_tokens,
            temperature=self.config.executor_temperature,
        )
        ctx = replace(
            outer,
            make_env=make_briefed,
            env_class=self.inner,
            policy_for_role=policy_for_role,
            config=outer.config.model_copy(update={"on_truncation": "keep"}),
            sampling=sampling,
        )
        played = await EpisodeRunner(ctx, task, seed).play()
        if self.inner.score_group is not Env.score_group and not played.error:
            await run_here(replace(ctx, make_env=make_inner), task, seed, [played])
        return played

    def _log(self, played: Episode) -> None:
        """Copy the executor's turns to the stream's episode, with no tokens to be trained on."""
        record, first_thread = self.episode.record, self.executor_threads
        for turn in played.turns:
            if turn.role != played.role:
                continue
            thread = first_thread + turn.thread
            self.executor_threads = max(self.executor_threads, thread + 1)
            messages = played.conversations[thread_name(turn.role, turn.thread)]
            record.conversations[thread_name(EXECUTOR, thread)] = messages
            bare = replace(turn, branch=0, start=0, end=0, logprobs=[], versions=[])
            record.turns.append(replace(bare, role=EXECUTOR, thread=thread))

    async def _curate(self, attempt: Attempt) -> None:
        config, turns = self.config, []

        async def ask(messages: list[Message], tools: Sequence[ToolSchema]) -> Reply:
            exchange = await self.transcript.generate(CURATOR, messages, tools)
            turns.append(self.transcript.record(exchange))
            return exchange.reply

        tries = TRIES if self.persistent_library else 1
        try:
            reviews = await review(self.library, attempt, ask, config, tries)
        except ContextFull as error:
            if not self.episode.record.last_turn(CURATOR):
                raise EtudeError(f"for the curator, {error}") from None
            self.episode.record.truncated = True
            return
        for turn, result in zip(turns, reviews, strict=True):
            turn.info = {"edits": result.edits}
            turn.tool_errors = sum("error" in edit for edit in result.edits)
            self.stats.edits += result.edits
        last = reviews[-1]
        self.stats.sizes.append(await self._sizes(last))
        if config.judge_weight and last.written:
            judge = Judge(CRITERION, role=JUDGE, max_tokens=config.judge_max_tokens)
            task = Task(prompt=attempt.shown(config))
            self.stats.judged.append(await judge.score(self, as_prompt(last.written), task))

    async def _sizes(self, last: Review) -> tuple[int, int]:
        """The tokens of the library and of the curator's input, guessed if there's no tokenizer."""
        text = "" if self.persistent_library else as_prompt(self.library.skills())
        tokens = await count_tokens(self.episode.ctx.policy_for_role(CURATOR)[1], text)
        if tokens is not None:
            return tokens, len(last.reply.context)
        prompt_bytes = sum(len(m["content"].encode(errors="replace")) for m in last.messages)
        return len(text.encode()) // BYTES_PER_TOKEN, max(prompt_bytes // BYTES_PER_TOKEN, 1)


def with_curator(
    cls: type[Env], make: Callable[[], Env], declared: Callable[[str], Any], skills: SkillsConfig
) -> type[Curation]:
    """Wrap an environment in a curator's. `declared` reads one of the wrapped one's attributes."""
    if skills.retrieval != "bm25":
        embedder(skills.embedding)  # so that a model that cannot load refuses the run
    asked_roles = [EXECUTOR, *cls.roles[1:], *declared("asks")]
    if skills.judge_weight:
        asked_roles.append(JUDGE)

    class Curated(Curation):
        config = skills
        inner = cls
        make_inner = staticmethod(make)
        asks = tuple(asked_roles)
        needs_sandbox = declared("needs_sandbox")

    Curated.__name__ = cls.__name__
    return Curated


def _mean(values: list[Any]) -> float:
    return fmean(values) if values else 0.0
