"""What a check finds."""

import logging
import shlex
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from agentrl.errors import InputError, RunError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warn", "fail"]  # with "fail", the run can't start
    detail: str
    fix: str | None = None  # a command or a flag. Where `detail` already gives the remedy, there is none.


def attempt(name: str, describe: Callable[[], str]) -> Check:
    """The check that passes with what `describe` returns, and fails with the error that it raises."""
    try:
        return Check(name, "ok", describe())
    except (InputError, RunError) as error:
        return Check(name, "fail", str(error))


def require(checks: Iterable[Check]) -> None:
    """Logs the warnings, and raises InputError at the first failure."""
    for check in checks:
        message = f"{check.detail} To mend it: {check.fix}" if check.fix else check.detail
        if check.status == "fail":
            raise InputError(message)
        if check.status == "warn":
            log.warning("%s", message)


def pip_install(*requirements: str, python: str = sys.executable) -> str:
    return shlex.join([python, "-m", "pip", "install", *requirements])
