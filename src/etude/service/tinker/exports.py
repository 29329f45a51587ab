"""External weights: a checkpoint's files, perhaps encrypted, behind links that need no key."""

import hmac
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyrage

from etude.core.errors import InputError

ENCRYPTED_SUFFIX = ".age"
SIGNED_PATH = "/api/v1/signed/"
"""The path under which a signature stands in for a key."""
LINK_SECONDS = 900


def parse_recipients(keys: Sequence[str]) -> list[Any]:
    """Reads age's own public keys, and SSH ones."""
    try:
        return [
            (pyrage.x25519 if key.startswith("age1") else pyrage.ssh).Recipient.from_str(key)
            for key in keys
        ]
    except pyrage.RecipientError as error:
        raise InputError(
            f"age_encryption_recipients has a key that is not valid ({error})."
        ) from None


def encrypt(folder: Path, recipients: Sequence[Any]) -> None:
    """Replaces each file with an encrypted one."""
    for path in list(folder.iterdir()):
        pyrage.encrypt_file(str(path), f"{path}{ENCRYPTED_SUFFIX}", recipients)
        path.unlink()


class LinkSigner:
    """Signs links to checkpoints' files. They stop working when the service is restarted."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(32)

    def sign(self, folder: str, file: str, expires: int) -> str:
        return hmac.new(self._secret, ascii((folder, file, expires)).encode(), "sha256").hexdigest()
