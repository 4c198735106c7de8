"""The settings of the models that take part in episodes without being trained. See settings.py for the form."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from agentrl.config.settings import SECONDS_PER_DAY, bounded
from agentrl.errors import InputError


@dataclass(frozen=True)
class ServedModelSettings:
    """Where a model is reached, if it is behind an API."""

    url: str | None = None
    """The base URL of an OpenAI-compatible API, such as http://HOST:PORT/v1. If unset, the model is loaded locally."""
    key_env: str | None = None
    """The name of the environment variable that holds the API's key. If unset, no key is sent."""
    concurrency: int = bounded(16, least=1)
    """Maximum number of requests in flight, from each rank that samples."""


@dataclass(frozen=True)
class ApiSettings(ServedModelSettings):
    """An OpenAI-compatible API, from which agentrl eval takes the replies of --model. The retries and the time-out also
    hold for a judge, a simulated user and a teacher."""

    retries: int = bounded(4, least=0)
    """Number of times that a request is retried after a server error or a lost connection. Waiting out a rate limit
    counts as one, however many tries it takes."""
    timeout: float = bounded(300.0, above=0, most=SECONDS_PER_DAY)
    """Seconds to wait for the API's reply to one request."""


@dataclass(frozen=True)
class JudgeSettings(ServedModelSettings):
    """An LLM judge, which scores episodes from 0 to 1 by a rubric. Its score is the reward term judge."""

    model: str | None = None
    """The judge: its name at judge.url, or else a Hugging Face name or a local folder. If unset, there is no judge."""
    rubric: str | None = None
    """A text file that says what makes an episode good. If unset, the judge asks how well the task was done."""
    mode: Literal["score", "rank"] = "score"
    """With score, the judge sees each episode alone. With rank, it sees a whole group and compares its episodes."""
    max_new_tokens: int = bounded(4096, least=1)
    """Maximum length of the judge's reply, in tokens, with any reasoning."""


@dataclass(frozen=True)
class UserSettings(ServedModelSettings):
    """The simulated user of --env dialogue, who follows each task's persona."""

    model: str | None = None
    """The model that plays the user: its name at user.url, or else a Hugging Face name or a local folder."""
    temperature: float = bounded(0.7, least=0)
    """Sampling temperature of the user's messages."""
    max_new_tokens: int = bounded(512, least=1)
    """Maximum length of one of the user's messages, in tokens, with any reasoning."""


def check_llm_settings(api: ApiSettings, judge: JudgeSettings, user: UserSettings) -> None:
    """Raises InputError."""
    for section, settings in {"api": api, "judge": judge, "user": user}.items():
        check_api_settings(section, settings)

    if not judge.model and (judge.url or judge.rubric or judge.mode != JudgeSettings.mode):
        raise InputError("judge.model needs a value: the name of the model that judges")
    if not user.model and user.url:
        raise InputError("user.model needs a value: the name of the model that plays the user")


def check_api_settings(section: str, settings: ServedModelSettings) -> None:
    """Raises InputError. No message repeats a URL or a variable's name, where a key may stand by mistake."""
    if settings.url and not is_base_url(settings.url):
        raise InputError(
            f"{section}.url must look like http://HOST:PORT/v1. For a key, pass --{section}.key_env VARIABLE."
        )
    if settings.key_env and not re.fullmatch(r"[A-Za-z_]\w*", settings.key_env):
        raise InputError(f"{section}.key_env takes the name of an environment variable, and not the key itself")
    if settings.key_env and not settings.url:
        raise InputError(f"{section}.key_env is set, but there is no API to send the key to. Add --{section}.url.")


def is_base_url(url: str) -> bool:
    """Whether it is an HTTP address with no user name or query, either of which might hold a key."""
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and parts.scheme in ("http", "https") and not set(url) & set("@?#")
