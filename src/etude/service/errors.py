"""Errors that carry an HTTP status. Any other InputError is a 400."""

from etude.core.errors import InputError


class HttpError(InputError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def not_found(what: str) -> HttpError:
    """A 404, also for what is another user's, so that its existence is not given away."""
    return HttpError(404, f"You have no {what:.200}.")
