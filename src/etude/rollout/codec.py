"""Between text and token ids, in a way that keeps people's and tools' text from being markup."""

import re
from collections.abc import Sequence
from typing import Any

BREAK = "\U0010fffd"
"""A private-use character. Text is encoded in pieces that end at it, so no token spans it."""


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._size = max(tokenizer.get_vocab().values()) + 1
        added = tokenizer.added_tokens_decoder
        marked = set(tokenizer.all_special_ids)
        self.added: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special = {t.content for i, t in added.items() if t.special or i in marked}
        self._special = _any_of([token for token in self.special if len(token) > 1])
        # SentencePiece puts a space before any text. In mid-text, a throwaway character takes it.
        adds_space = self.decode(self._encode("a") * 2) == "a a"
        self._anchor = len(self._encode(BREAK)) if adds_space else 0

    def protect(self, value: Any) -> Any:
        """`value`, with each control token that its strings spell out broken up."""
        if isinstance(value, str):
            text = value.encode(errors="replace").decode().replace(BREAK, "")  # lone surrogates
            return self._special.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)
        if isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        return [self.protect(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, continues: bool = False) -> list[int]:
        """`continues` says that the tokens will follow others."""
        tokens: list[int] = []
        for i, piece in enumerate(text.split(BREAK)):
            if self._anchor and (i or continues):
                tokens += self._encode(BREAK + piece)[self._anchor :]
            else:
                tokens += self._encode(piece)
        return tokens

    def encode_plain(self, text: str) -> list[int]:
        """A whole prompt, as the tokenizer itself reads it."""
        return list(self._tokenizer.encode(text.encode(errors="replace").decode(), verbose=False))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        """An image's patch has no text. Nor has an id past the vocabulary, which can be sampled."""
        known = [token for token in tokens if 0 <= token < self._size]
        text: str = self._tokenizer.decode(known, clean_up_tokenization_spaces=False)
        return text

    def first_special(self, text: str) -> str | None:
        found = self._special.search(text)
        return found[0] if found else None


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")
