"""Between text and token ids, in a way that keeps people's and tools' text from being markup."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from etude.core.errors import InputError

BREAK = "\U0010fffd"
"""A private-use character. Text is encoded in pieces that end at it, so no token spans it."""


class SafeTokenizer:
    def __init__(self, tokenizer: Any, vocabulary: int | None = None) -> None:
        """`vocabulary` is how many tokens the model has embeddings for."""
        self._tokenizer = tokenizer
        self._size = max(tokenizer.get_vocab().values()) + 1
        self._embedded = vocabulary or self._size
        added = tokenizer.added_tokens_decoder
        marked = set(tokenizer.all_special_ids)
        self.added: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special = {t.content for i, t in added.items() if t.special or i in marked}
        self.unembedded = {text for text, i in self.added.items() if i >= self._embedded}
        self._special = any_of(self.special)
        # SentencePiece puts a space before any text. In mid-text, a throwaway character takes it.
        adds_space = self.decode(self._encode("a") * 2) == "a a"
        self._anchor = self._encode(BREAK) if adds_space else []

    def protect(self, value: Any, tokens: re.Pattern[str] | None = None) -> Any:
        """`value`, with the `tokens` that its strings spell out broken up. By default, all."""
        if isinstance(value, str):
            text = value.encode(errors="replace").decode().replace(BREAK, "")  # lone surrogates
            return (tokens or self._special).sub(broken_up, text)
        if isinstance(value, dict):
            return {self.protect(k, tokens): self.protect(v, tokens) for k, v in value.items()}
        return [self.protect(item, tokens) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, continues: bool = False) -> list[int]:
        """`continues` says that the tokens will follow others."""
        tokens: list[int] = []
        for i, piece in enumerate(text.split(BREAK)):
            if self._anchor and (i or continues):
                tokens += self._encode(BREAK + piece)[len(self._anchor) :]
            else:
                tokens += self._encode(piece)
        return self._embeddable(tokens)

    def encode_plain(self, text: str) -> list[int]:
        """A whole prompt, as the tokenizer itself reads it."""
        text = text.encode(errors="replace").decode()
        return self._embeddable(list(self._tokenizer.encode(text, verbose=False)))

    def decode(self, tokens: Sequence[int], continues: bool = False) -> str:
        """An image's patch has no text. Nor has an id past the vocabulary, which can be sampled."""
        if continues and self._anchor:
            first = self._encode("a")
            return self.decode([*first, *tokens])[len(self.decode(first)) :]
        known = [token for token in tokens if 0 <= token < self._size]
        text: str = self._tokenizer.decode(known, clean_up_tokenization_spaces=False)
        return text

    def specials_in(self, text: str) -> list[str]:
        return self._special.findall(text)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _embeddable(self, tokens: list[int]) -> list[int]:
        if (highest := max(tokens, default=0)) >= self._embedded:
            raise InputError(
                f"The token {self.decode([highest])!r} has the id {highest:,}, and the model has "
                f"embeddings for only {self._embedded:,} tokens. After adding a token, call "
                "resize_token_embeddings on the model and save it."
            )
        return tokens


def broken_up(token: re.Match[str]) -> str:
    """A token's text with a break in it, so that it is encoded as plain text."""
    return token[0][0] + BREAK + token[0][1:]


def after(start: str, text: str) -> str | None:
    """What follows `start` in `text`, whose breaks do not count. None if it begins otherwise."""
    end = len(start)
    while (breaks := text.count(BREAK, 0, end)) > end - len(start):
        end = len(start) + breaks
    return text[end:] if text[:end].replace(BREAK, "") == start else None


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches those that are long enough to be broken up."""
    longest_first = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")
