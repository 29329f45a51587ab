"""Token ids as text, by the tokenizer that the run keeps."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from etude.dashboard.registry import RunLocation
from etude.runs.folder import TOKENIZERS

Spell = Callable[[Sequence[int]], list[str]]
"""One piece for each token. Of a character's several tokens, the last has the text."""
PATCH = "▦"


def speller(location: RunLocation, policy: str) -> Spell:
    """A function that spells a policy's tokens. If the run has no tokenizer, it gives the ids."""
    path = location.find(f"{TOKENIZERS}/{policy}.json")
    tokenizer = _load(path, path.stat().st_mtime_ns) if path and path.is_file() else None

    def spell(ids: Sequence[int]) -> list[str]:
        stream, pieces = DecodeStream(skip_special_tokens=False), []
        for id in ids:
            if id < 0 or id >= 1 << 32 or tokenizer is None:
                pieces.append(PATCH if id < 0 else f"⟨{id}⟩")
                continue
            try:
                pieces.append(stream.step(tokenizer, id) or "")
            except Exception:  # the library has no narrower kind, for bytes that are no text
                stream = DecodeStream(skip_special_tokens=False)
                pieces.append(tokenizer.decode([id], skip_special_tokens=False))
        return pieces

    return spell


@lru_cache(2)
def _load(path: Path, _stamp: int) -> Tokenizer | None:
    try:
        return Tokenizer.from_file(str(path))
    except Exception:
        return None
