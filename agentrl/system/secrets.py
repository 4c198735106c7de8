"""Keeps keys from the code that a model drives, and out of all that is stored.

- agentrl's own keys are those of `OWN_KEYS`, and the variables that a run's `key_env` settings name. A child process
  gets one only by name: see `child_environment`.
- A secret is the value of such a key, or any value of which both its variable's name and its own looks say that it is
  one. `redacted` writes `$NAME` in its place, wherever text enters an episode or a log.
"""

import contextlib
import functools
import io
import json
import logging
import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote

from agentrl.errors import InputError, RunError

T = TypeVar("T")

OWN_KEYS = frozenset(
    {
        "AGENTRL_API_KEY",
        "AGENTRL_SERVER_KEY",
        "HF_TOKEN",
        "HUGGING_FACE_HUB_TOKEN",
        "RAY_AUTH_TOKEN",
        "SGLANG_ADMIN_API_KEY",
        "SGLANG_API_KEY",
        "SWANLAB_API_KEY",
        "VLLM_API_KEY",
        "WANDB_API_KEY",
    }
)
MIN_SECRET_CHARS = 6  # a shorter value, such as EMPTY, would be found in any text

_SECRET_NAME = re.compile(
    r"((^|_)(KEY|PASS|PAT|CRED|CREDENTIAL)|_PWD|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE)S?\d*(_|$)", re.I
)
_ABOUT_A_SECRET = re.compile(r"_(PATH|FILE|DIR|URL|NAME|ENV|LIMIT)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_NUMBER = re.compile(r"[\d\W_]{1,15}")
_WORD = re.compile(r"([A-Z]?[a-z]{1,15}([A-Z][a-z]{2,15}|Id|ID|At)*|[A-Z]{1,15})\d?|\d{1,2}")  # as in an identifier
_READ_BY_NATIVE_CODE = "RAY_AUTH_TOKEN"  # which does not look in `os.environ`

_lock = threading.Lock()
_keys_of_runs: list[frozenset[str]] = []  # one for each `guarding` block that is open


@contextlib.contextmanager
def guarding(key_variables: Iterable[str]) -> Iterator[None]:
    """For a run. These variables count as agentrl's own keys, and our log messages and errors are redacted.

    No process that is started in the block inherits an own key, whoever starts it. They stay in `os.environ`, from
    which the user's own clients may read them.

    Blocks may nest, and overlap on several threads.
    """
    names = frozenset(key_variables)
    with _lock:
        _keys_of_runs.append(names)
        for name in _own_keys().intersection(os.environ) - {_READ_BY_NATIVE_CODE}:
            os.unsetenv(name)  # a child inherits the C library's environment, of which `os.environ` is a copy
        if not isinstance(logging.getLogRecordFactory(), _RedactingFactory):
            logging.setLogRecordFactory(_RedactingFactory(logging.getLogRecordFactory()))
    try:
        yield
    except (InputError, RunError) as error:
        error.args = redacted(error.args)
        raise
    finally:
        with _lock:
            _keys_of_runs.remove(names)
            still_withheld = _own_keys() if _keys_of_runs else frozenset()
            for name in (OWN_KEYS | names).intersection(os.environ) - still_withheld:
                os.putenv(name, os.environ[name])
            factory = logging.getLogRecordFactory()
            if not _keys_of_runs and isinstance(factory, _RedactingFactory):
                logging.setLogRecordFactory(factory.wrapped)


class _RedactingFactory:
    """A filter would not do: on a logger it misses those below, and the handlers may be the user's."""

    def __init__(self, wrapped: Callable[..., logging.LogRecord]) -> None:
        self.wrapped = wrapped

    def __call__(self, *arguments: Any, **options: Any) -> logging.LogRecord:
        record = self.wrapped(*arguments, **options)
        if str(record.name).partition(".")[0] == "agentrl":
            record.msg = redacted(record.getMessage())
            record.args = ()
        return record


def child_environment(named: Collection[str] = ()) -> dict[str, str]:
    """This process's environment, without those of agentrl's own keys that are not `named` for the child."""
    withheld = _own_keys().difference(named)
    return {name: value for name, value in os.environ.items() if name not in withheld}


def redacted(value: T) -> T:
    """A text, or dicts, lists and tuples of texts, with `$NAME` in place of each secret."""
    spellings = _spellings()
    return _replaced(value, spellings) if spellings else value


def copy_redacted(source: io.BufferedReader, destination: IO[bytes]) -> None:
    """Copies a stream as it comes, until it ends. A secret may arrive in pieces."""
    spellings = [(os.fsencode(secret), os.fsencode(name)) for secret, name in _spellings()]
    held_back = b""
    while chunk := source.read1():
        data = held_back + chunk
        for secret, name in spellings:
            data = data.replace(secret, name)
        beginnings = (size for secret, _ in spellings for size in range(len(secret)) if data.endswith(secret[:size]))
        cut = len(data) - max(beginnings, default=0)
        destination.write(data[:cut])
        held_back = data[cut:]
    destination.write(held_back)


def _own_keys() -> frozenset[str]:
    return OWN_KEYS.union(*_keys_of_runs)


def _spellings() -> list[tuple[str, str]]:
    """Each spelling of each secret, with its stand-in. The longest come first."""
    stand_ins: dict[str, str] = {}
    own_keys = _own_keys()
    for name, value in sorted(os.environ.items()):
        for secret in _secrets_in(name, value.strip(), name in own_keys):
            stand_ins = dict.fromkeys(_spellings_of(secret), f"${name}") | stand_ins
    return sorted(stand_ins.items(), key=lambda item: (-len(item[0]), item))


@functools.lru_cache(maxsize=256)
def _spellings_of(secret: str) -> frozenset[str]:
    """As it is, in JSON, in JSON that is inside JSON, and in a URL."""
    spellings = {secret}
    for _ in range(2):
        spellings |= {json.dumps(text, ensure_ascii=flag)[1:-1] for text in spellings for flag in (True, False)}
    return frozenset({*spellings, quote(os.fsencode(secret), safe="")})


@functools.lru_cache(maxsize=4096)
def _secrets_in(name: str, value: str, is_own_key: bool) -> list[str]:
    """The variable's value, the items of a list of keys, or the password in a URL."""
    candidates = [spelling for password in _URL_PASSWORD.findall(value) for spelling in (password, unquote(password))]
    if _SECRET_NAME.search(name) and not _ABOUT_A_SECRET.search(name):
        candidates += re.split(r",\s*", value) if re.search(r"(KEY|TOKEN)S$", name, re.IGNORECASE) else [value]
    secrets = [value] if is_own_key else filter(_looks_secret, candidates)
    return [secret for secret in secrets if len(secret) >= MIN_SECRET_CHARS]


def _looks_secret(value: str) -> bool:
    """Not a number, a word or an identifier, which a task may hold by chance. Three hyphens make a passphrase."""
    if _NUMBER.fullmatch(value):
        return False
    return value.count("-") >= 3 or not all(map(_WORD.fullmatch, re.findall(r"[^\W_]+", value)))


def _replaced(value: Any, spellings: list[tuple[str, str]]) -> Any:
    if isinstance(value, str):
        for secret, name in spellings:
            if secret in value:
                value = value.replace(secret, name)
        return value
    if isinstance(value, dict):
        copy: Any = {_replaced(key, spellings): _replaced(item, spellings) for key, item in value.items()}
    elif isinstance(value, list):
        copy = [_replaced(item, spellings) for item in value]
    elif isinstance(value, tuple):
        copy = tuple(_replaced(item, spellings) for item in value)
    else:
        return value
    return value if copy == value else copy  # what holds no secret keeps its class
