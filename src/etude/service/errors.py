"""A refusal, with its HTTP status. Any other InputError is a 400."""

from etude.core.errors import InputError


class Refusal(InputError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def missing(what: str) -> Refusal:
    """Also for what is another user's, so that its being there is not given away."""
    return Refusal(404, f"You have no {what:.200}.")
