"""Checks and builds the teacher of on-policy distillation."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from agentrl.chat.loading import check_model_path, load_config, load_tokenizer
from agentrl.chat.vocabulary import decoding_difference, tokenizer_difference, vocab_size
from agentrl.config.config import Config
from agentrl.config.settings import LoraSettings
from agentrl.errors import InputError, RunError
from agentrl.model.context import load_context
from agentrl.model.distributed.ranks import Ranks

if TYPE_CHECKING:
    from agentrl.algorithms.distillation import Teacher
    from agentrl.engines.scoring import ScoringServer

log = logging.getLogger(__name__)

PROBE_IDS = range(40, 72)


def check_teacher(config: Config) -> str:
    """Raises InputError unless the teacher can score the policy's episodes, and else describes it. Loads no weights."""
    name = config.teacher.model
    if not name:
        raise InputError(
            "distillation needs a teacher. Pass --teacher.model NAME or DIR: a model with the same tokenizer as "
            "--model, such as a run's best/ folder. If an SGLang or vLLM server holds it, add --teacher.url URL."
        )
    check_model_path(config.model)
    if not config.teacher.url:
        _check_local(config, name)
        return f"{name} has the policy's tokenizer"

    from agentrl.engines.scoring import ScoringServer

    with contextlib.closing(ScoringServer(config.connection(config.teacher))) as server:
        try:
            _check_server(config, name, server)
        except RunError as error:
            raise InputError(f"teacher.url: {error}") from None
        return f"{name}, in {server.card.engine} at {server.url}, has the policy's tokenizer"


@contextlib.contextmanager
def open_teacher(config: Config, tokenizer: Any, ranks: Ranks) -> Iterator["Teacher | None"]:
    """The teacher that `check_teacher` has passed, or None in a run without one. `tokenizer` is the policy's."""
    settings = config.teacher
    if not settings.model:
        yield None
        return

    from agentrl.algorithms.distillation import ScoreRows, Teacher, score_locally
    from agentrl.model.distributed.data_parallel import DataParallel
    from agentrl.model.policy import Policy

    score_rows: ScoreRows
    with contextlib.ExitStack() as stack:
        if settings.url:
            from agentrl.engines.scoring import ScoringServer

            server = ScoringServer(config.connection(settings))
            score_rows = stack.enter_context(contextlib.closing(server)).score_rows
        else:
            log.info("Loading %s as the teacher.", settings.model)
            with _naming_the_teacher():
                model = Policy(
                    settings.model,
                    LoraSettings(rank=0),
                    config.compute,
                    trust_remote_code=config.trust_remote_code,
                    frozen=True,
                )
            score_rows = functools.partial(score_locally, model)
        yield Teacher(score_rows, settings, vocab_size(tokenizer), DataParallel(ranks))


def _check_local(config: Config, name: str) -> None:
    with _naming_the_teacher():
        check_model_path(name)
        _check_loadable(name, load_config(name, config.trust_remote_code))
        theirs = load_tokenizer(name, config.trust_remote_code)
        context = load_context(name, config.trust_remote_code)
    _refuse_tokenizer(name, tokenizer_difference(load_tokenizer(config.model, config.trust_remote_code), theirs))
    if context:
        _check_context(config, context)


def _check_loadable(name: str, model_config: Any) -> None:
    from agentrl.model.support import obstacle  # only now, since importing torch takes seconds

    reason = obstacle(model_config)
    if reason:
        raise InputError(f"{name} can't be loaded here: {reason}. For a teacher on a server, pass --teacher.url.")


def _check_server(config: Config, name: str, server: "ScoringServer") -> None:
    _check_not_a_sampler(config, server.url)
    card = server.card
    if name not in (card.name, card.path) and Path(name).expanduser().resolve() != Path(card.path):
        raise InputError(f"teacher.model: the server at {server.url} holds {card.name}, not {name}.")

    ours = load_tokenizer(config.model, config.trust_remote_code)
    try:
        difference = decoding_difference(ours, server.api.detokenize)
    except (RunError, LookupError, TypeError):
        difference = tokenizer_difference(ours, _load_served_tokenizer(config, name, server.url))
    _refuse_tokenizer(name, difference)
    _check_context(config, server.max_tokens())
    server.prompt_logprobs(list(PROBE_IDS))


def _load_served_tokenizer(config: Config, name: str, url: str) -> Any:
    """For a server that can't decode, the tokenizer that goes with its model's name."""
    try:
        check_model_path(name)
        return load_tokenizer(name, config.trust_remote_code)
    except InputError:
        raise InputError(
            f"teacher.url: cannot compare the tokenizers. The server at {url} does not decode ids, and that of {name} "
            "can't be loaded here. Start the server without --skip-tokenizer-init."
        ) from None


def _check_not_a_sampler(config: Config, url: str) -> None:
    if not (config.servers and config.servers.url):
        return
    from agentrl.engines.backends import backend_of
    from agentrl.engines.remote.connecting import server_urls

    if _address(url) in map(_address, server_urls(backend_of(config))):
        raise InputError(
            f"teacher.url: the run samples through {url} too, and would replace the teacher's weights with the "
            "policy's. Give the teacher a server of its own."
        )


def _address(url: str) -> tuple[str | None, int | None, str]:
    from agentrl.engines.remote.transport import LOOPBACK_HOSTS

    parts = urlsplit(url)
    host = "localhost" if parts.hostname in LOOPBACK_HOSTS else parts.hostname
    return host, parts.port, parts.path


def _refuse_tokenizer(name: str, difference: str | None) -> None:
    if difference:
        raise InputError(
            f"teacher.model: {name} has a different tokenizer: {difference}. A teacher scores the very token ids that "
            "the policy sampled, so it must have the same one. Try a larger model of the policy's family."
        )


def _check_context(config: Config, teacher_tokens: int) -> None:
    policy_context = load_context(config.model, config.trust_remote_code)
    longest = min(config.rollout.max_tokens, policy_context or config.rollout.max_tokens)
    if longest > teacher_tokens:
        raise InputError(
            f"rollout.max_tokens: an episode may have {longest} tokens, but the teacher takes only {teacher_tokens}. "
            f"Pass --rollout.max_tokens {teacher_tokens}."
        )


@contextlib.contextmanager
def _naming_the_teacher() -> Iterator[None]:
    """The loaders' errors name the setting `model`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"teacher.model: {str(error).removeprefix('model: ')}") from error
