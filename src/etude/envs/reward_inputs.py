"""What a classifier reads of an episode: its conversation as token ids, with the reply whole."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from etude.chat.template import ChatTemplate
from etude.chat.thinking import split_thinking
from etude.chat.tokenizer import SafeTokenizer
from etude.core.episode import SUMMARY, Episode, thread_name
from etude.core.errors import InputError, describe
from etude.core.policy import ToolSchema
from etude.core.task import Message, images_in
from etude.core.tree import common_prefix, without_padding
from etude.data.messages import as_messages
from etude.envs.config import RewardModelConfig
from etude.rollout.sft import with_thought_apart

if TYPE_CHECKING:
    from etude.model.classifier import Classifier

log = logging.getLogger(__name__)

INPUTS = {
    "chat": "the whole conversation, in its chat template",
    "text": "the prompt and the reply as one text",
    "pair": "the prompt and the reply as a pair",
    "reply": "the reply alone",
}


class Unreadable(Exception):
    """The classifier cannot read this episode, which therefore has no score."""


@dataclass(frozen=True)
class Dialogue:
    """A conversation that ends with the reply to be scored."""

    messages: Sequence[Message]
    reply: str
    """The last message's text, without thinking."""
    tools: Sequence[ToolSchema] = field(default_factory=list)
    trl_input: str | None = None
    """For a model in TRL's list of rewards: what TRL would give it, "chat" or "text"."""

    @classmethod
    def of_trl(cls, prompt: Any, completion: Any) -> "Dialogue":
        """From two texts, or two lists of messages."""
        if isinstance(completion, str):
            asked = as_messages(prompt)
            return cls(
                [*asked, {"role": "assistant", "content": completion}], completion, [], "text"
            )
        return cls([*prompt, *completion], completion[-1]["content"], [], "chat")

    @classmethod
    def of(cls, scored: Episode | Sequence[Message]) -> "Dialogue":
        """An episode's ends with its first role's last reply, and not with what answered that."""
        if isinstance(scored, Episode):
            turns = [t for t in scored.turns if t.role == scored.role and SUMMARY not in t.info]
            if not turns:
                raise Unreadable("the episode has no reply")
            last = turns[-1]
            messages = scored.conversations[thread_name(last.role, last.thread)]
            return cls(messages[: last.message + 1], last.text, scored.tools)
        if isinstance(scored, str) or not scored or scored[-1].get("role") != "assistant":
            raise TypeError("a reward model scores episodes, or chats that end with the assistant")
        messages = as_messages(list(scored))
        content = messages[-1]["content"]
        thought, text = split_thinking(content)
        return cls(messages, text if thought else content)

    @property
    def prompt(self) -> str:
        """The text of all that came before the reply."""
        return "\n\n".join(m["content"] for m in self.messages[:-1] if m["content"])


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int] | None = None
    cut: bool = False
    """Whether the start of the prompt was left out."""


class InputEncoder:
    """Encodes dialogues for one classifier. Text that spells a special token stays text."""

    def __init__(self, classifier: "Classifier", config: RewardModelConfig) -> None:
        self._tokenizer, self._config = classifier.tokenizer, config
        self.limit = min(filter(None, [classifier.limit, config.max_tokens]), default=None)
        self.input = config.input if config.input != "auto" else _usual_input(classifier)
        self._safe = SafeTokenizer(self._tokenizer, classifier.vocabulary)
        self._opening_ids = self._tokenizer.bos_token_id, self._tokenizer.cls_token_id
        self._is_decoder = classifier.is_decoder
        if self.input == "chat":
            self._require_template()

    def _require_template(self) -> None:
        if not self._tokenizer.chat_template:
            raise InputError(
                f"The reward model {self._config.name} has no chat template. Name it in "
                "[env.reward_models], with the input 'text', 'pair' or 'reply'."
            )

    @cached_property
    def _template(self) -> ChatTemplate | None:
        """None where Etude could not prompt with it, which a reward model's need not allow."""
        try:
            return ChatTemplate(self._tokenizer)
        except InputError as error:
            log.debug("%s's template is applied as it is.", self._config.name, exc_info=error)
            return None

    def encode(self, dialogue: Dialogue) -> Tokens:
        kind = dialogue.trl_input or self.input
        if kind != "reply" and images_in(dialogue.messages):
            raise Unreadable("it reads text, and the episode has an image")
        if kind == "reply":
            return self._encode_texts([dialogue.reply])
        if kind == "pair":
            return self._encode_texts([dialogue.prompt, dialogue.reply])
        ids = self._encode_whole(dialogue.messages, dialogue)
        if dialogue.trl_input and self._is_decoder:  # TRL pads as the tokenizer does, or with EOS
            pad = self._tokenizer.pad_token_id
            ids = without_padding(ids, self._tokenizer.eos_token_id if pad is None else pad)
        if not ids:
            raise Unreadable("the episode has no text")
        if self.limit is None or len(ids) <= self.limit:
            return Tokens(ids)
        opening = [*dialogue.messages[:-1], {"role": "assistant", "content": ""}]
        prompt = common_prefix(np.array(ids), np.array(self._encode_whole(opening, dialogue)))
        first = ids[:1] if ids[0] in self._opening_ids else []
        self._check_cut(len(ids), len(first) + len(ids) - prompt)
        return Tokens(first + ids[len(ids) - self.limit + len(first) :], cut=True)

    def _encode_whole(self, messages: Sequence[Message], dialogue: Dialogue) -> list[int]:
        if (dialogue.trl_input or self.input) == "text":
            text = self._safe.escape(dialogue.prompt + messages[-1]["content"])
            ids = self._safe.encode(text)
            return ids if dialogue.trl_input else self._with_special_tokens(ids)
        self._require_template()
        try:
            if self._template:
                if not self._template.traits.inlines_thinking:  # as when it was trained
                    messages = list(map(with_thought_apart, messages))
                text = self._template.render(messages, dialogue.tools, prompt=False)
            else:
                text = self._tokenizer.apply_chat_template(
                    self._safe.escape(list(messages)), list(dialogue.tools) or None, tokenize=False
                )
        except Exception as error:  # a template can raise anything
            raise Unreadable(f"its chat template refuses the episode: {describe(error)}") from error
        return self._safe.encode(text)

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        """Between those that the tokenizer puts around any text."""
        bare, whole = self._safe.encode("a"), self._safe.encode_plain("a")
        start = whole.index(bare[0])
        return [*whole[:start], *ids, *whole[start + len(bare) :]]

    def _encode_texts(self, texts: list[str]) -> Tokens:
        whole = self._tokenize(texts)
        if self.limit is None or len(whole.ids) <= self.limit:
            return whole
        self._check_cut(
            len(whole.ids), len(self._tokenize([""] * (len(texts) - 1) + texts[-1:]).ids)
        )
        self._tokenizer.truncation_side = "left"
        cut = self._tokenize(texts, truncation="only_first", max_length=self.limit)
        return cut._replace(cut=True)

    def _tokenize(self, texts: Sequence[str], **options: object) -> Tokens:
        # As a batch of one: otherwise an empty reply would turn a pair into a single text.
        batches = ([text.encode(errors="replace").decode()] for text in texts)
        found = self._tokenizer(*batches, split_special_tokens=True, verbose=False, **options)
        if not found["input_ids"][0]:
            raise Unreadable("the episode has no text")
        return Tokens(found["input_ids"][0], found.get("token_type_ids", [None])[0])

    def _check_cut(self, length: int, needed: int) -> None:
        """Raise unless the prompt may be cut, and the `needed` tokens leave it some room."""
        assert self.limit
        if needed >= self.limit:
            raise Unreadable(
                f"it reads {self.limit:,} tokens, and the reply takes {needed:,} of them. Lower "
                "rollout.max_tokens"
            )
        if not self._config.truncate:
            raise Unreadable(
                f"it reads {self.limit:,} tokens, and the episode has {length:,}. Set its "
                "truncate = true to cut the start of the prompt"
            )


def _usual_input(classifier: "Classifier") -> str:
    if classifier.is_decoder:
        return "chat" if classifier.tokenizer.chat_template else "text"
    return "pair" if classifier.config.num_labels == 1 else "reply"
