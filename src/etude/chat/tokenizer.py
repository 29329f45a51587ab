"""Between text and token ids, in a way that keeps people's and tools' text from being markup."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from etude.core.errors import InputError

BREAK = "\U0010fffd"
"""A private-use character. Text is encoded in pieces that end at it, so no token spans it."""
IMAGE_SLOT = "\U0010fff2"
"""A private-use character that stands where an image does. Any other `<image>` is mere text."""
CACHED_PROMPTS = 128
"""The episodes of a group begin with one prompt, and at about the same time."""


class SafeTokenizer:
    """A transformers tokenizer that can encode a special token's text as plain text."""

    def __init__(self, tokenizer: Any, vocabulary: int | None = None) -> None:
        """`vocabulary` is how many tokens the model has embeddings for."""
        self._is_native = _runs_natively(tokenizer)
        self._backend = tokenizer
        if self._is_native:
            self._backend = tokenizer.backend_tokenizer
            self._backend.no_truncation()  # a tokenizer.json may ask for either
            self._backend.no_padding()
        self._size = max(tokenizer.get_vocab().values()) + 1
        self._embedded = vocabulary or self._size
        added = tokenizer.added_tokens_decoder
        special_ids = set(tokenizer.all_special_ids)
        self.added: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special = {t.content for i, t in added.items() if t.special or i in special_ids}
        self.unembedded = {text for text, i in self.added.items() if i >= self._embedded}
        self._special = any_of(self.special)
        # SentencePiece puts a space before any text. In mid-text, a throwaway character takes it.
        self.adds_space = self.decode(self._ids("a") * 2) == "a a"
        self._throwaway = self._ids(BREAK) if self.adds_space else []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_encode_cached"}

    def escape(self, value: Any, tokens: re.Pattern[str] | None = None) -> Any:
        """`value`, with the `tokens` that its strings spell out broken up. By default, all."""
        if isinstance(value, str):
            text = value.encode(errors="replace").decode().replace(BREAK, "")  # lone surrogates
            return (tokens or self._special).sub(broken_up, text)
        if isinstance(value, dict):
            return {self.escape(k, tokens): self.escape(v, tokens) for k, v in value.items()}
        return [self.escape(item, tokens) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, continues: bool = False) -> list[int]:
        """The tokens of escaped text. `continues` says that they will follow others."""
        if continues:
            return self._encode(text, continues=True)
        return list(self._encode_cached(text))

    def encode_plain(self, text: str) -> list[int]:
        """A whole prompt, as the tokenizer itself reads it."""
        text = text.encode(errors="replace").decode()
        return self._check_embedded(self._ids(text, add_special_tokens=True))

    def decode(self, tokens: Sequence[int], continues: bool = False) -> str:
        """The tokens' text. An image's patch has none, nor has a sampled id past the vocabulary."""
        if continues and self.adds_space:
            first = self._ids("a")
            return self.decode([*first, *tokens])[len(self.decode(first)) :]
        known = [token for token in tokens if 0 <= token < self._size]
        if self._is_native:
            return str(self._backend.decode(known, skip_special_tokens=False))
        return str(self._backend.decode(known, clean_up_tokenization_spaces=False))

    def to_json(self) -> str:
        """The tokenizer as its `tokenizer.json`. Raises ValueError if it has no such form."""
        backend = getattr(self._backend, "backend_tokenizer", self._backend)
        if not hasattr(backend, "to_str"):
            raise ValueError("the model's tokenizer is not one of the `tokenizers` library")
        return str(backend.to_str())

    def specials_in(self, text: str) -> list[str]:
        return self._special.findall(text)

    @cached_property
    def _encode_cached(self) -> Callable[[str], list[int]]:
        return lru_cache(CACHED_PROMPTS)(self._encode)

    def _encode(self, text: str, continues: bool = False) -> list[int]:
        tokens: list[int] = []
        for i, piece in enumerate(text.split(BREAK)):
            if self.adds_space and (i > 0 or continues):
                tokens += self._ids(BREAK + piece)[len(self._throwaway) :]
            else:
                tokens += self._ids(piece)
        return self._check_embedded(tokens)

    def _ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if self._is_native:  # unlike `encode`, this finds no offsets and lets go of the GIL
            encodings = self._backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
            return list(encodings[0].ids)
        ids = self._backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(ids)

    def _check_embedded(self, tokens: list[int]) -> list[int]:
        highest = max(tokens, default=0)
        if highest >= self._embedded:
            raise InputError(
                f"The token {self.decode([highest])!r} has the id {highest:,}, and the model has "
                f"embeddings for only {self._embedded:,} tokens. After adding a token, call "
                "resize_token_embeddings on the model and save it."
            )
        return tokens


def _runs_natively(tokenizer: Any) -> bool:
    """Whether a tokenizer only wraps one of the `tokenizers` library, which is faster alone.

    A few families' classes, such as CodeLlama's, add steps of their own to these methods.
    """
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.split_special_tokens:
        return False
    methods = [getattr(tokenizer, m, None) for m in ("encode", "decode", "_encode_plus", "_decode")]
    modules = [getattr(method, "__module__", "") for method in methods]
    return all(module.startswith("transformers.tokenization_utils") for module in modules)


def broken_up(token: re.Match[str]) -> str:
    """A token's text with a break in it, so that it is encoded as plain text."""
    return token[0][0] + BREAK + token[0][1:]


def text_after(start: str, text: str) -> str | None:
    """What follows `start` in `text`, whose breaks do not count. None if it begins otherwise."""
    end = len(start)
    while (breaks := text.count(BREAK, 0, end)) > end - len(start):
        end = len(start) + breaks
    return text[end:] if text[:end].replace(BREAK, "") == start else None


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of the tokens that is long enough to be broken up."""
    longest_first = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")
