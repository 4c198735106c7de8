"""The ways in which a call of a user's code can fail without raising."""


class CallFault(Exception):
    """A call did not return. The message names the call and the line."""

    traceback = ""  # if it happened in another process


class CallTimeout(CallFault):
    """It ran past its time limit."""

    def __init__(self, what: str, seconds: float, place: str, verb: str = "return") -> None:
        message = f"{what} did not {verb} within {seconds:g} seconds (--rollout.timeout)."
        if place:
            message += f" It stood at {place}."
        super().__init__(message)


class CallExited(CallFault):
    """It tried to end the program."""


class Aborted(BaseException):
    """Raised inside the user's code, to stop it. It is no `Exception`, so that `except Exception` lets it pass."""
