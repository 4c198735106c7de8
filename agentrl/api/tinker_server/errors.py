"""Refusals with an HTTP status of their own. Any other InputError is answered with 400."""

from http import HTTPStatus

from agentrl.errors import InputError


class HttpError(InputError):
    """A request that is refused with this status and message."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status
