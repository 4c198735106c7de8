"""agentrl serve"""

import contextlib
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentrl.api.tinker_server.settings import ServeConfig
from agentrl.api.tinker_server.store import WeightsStore
from agentrl.config.parsing import parse_settings
from agentrl.config.settings import ComputeSettings
from agentrl.errors import InputError
from agentrl.report.replay.export_model import is_adapter, write_merged
from agentrl.system import http_server

log = logging.getLogger(__name__)


def run(flags: Sequence[str]) -> None:
    """Serve until the process is stopped."""
    config = parse_settings(ServeConfig, flags, "agentrl serve")
    user_key = os.environ.get("AGENTRL_API_KEY", "").strip()
    if user_key and not user_key.startswith("tml-"):
        log.warning("Tinker's client takes only keys that start with tml-. MinT's also takes sk-.")

    # The port and the folder are taken before the model loads, so that a taken one fails at once, and an early client
    # only waits.
    with (
        _listen(config.host, config.port) as listener,
        contextlib.closing(WeightsStore(Path(config.out))) as store,
        _as_plain_model(config.model) as model_path,
    ):
        _serve(config, model_path, listener, store, user_key)


@contextlib.contextmanager
def _as_plain_model(name: str) -> Iterator[str]:
    """An adapter, such as RUN/model, is merged into a temporary copy of its base model."""
    if not is_adapter(Path(name)):
        yield name
        return
    with tempfile.TemporaryDirectory(prefix="agentrl-") as scratch:
        write_merged(Path(name), Path(scratch, "model"))
        yield str(Path(scratch, "model"))


def _listen(host: str, port: int) -> socket.socket:
    try:
        return http_server.listen(host, port)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def _serve(config: ServeConfig, model_path: str, listener: socket.socket, store: WeightsStore, user_key: str) -> None:
    from agentrl.api.backbone import Backbone
    from agentrl.api.tinker_server.app import make_app
    from agentrl.api.tinker_server.chat import ChatRoutes
    from agentrl.api.tinker_server.operations import TinkerService

    backbone = Backbone(model_path, ComputeSettings(**vars(config.compute)), config.limits.tokens)
    api_key = user_key or f"tml-{secrets.token_urlsafe(24)}"

    with contextlib.closing(TinkerService(backbone, config, store)) as service:
        chat = ChatRoutes(backbone, config.alias or config.model, config.template, service.worker)
        log.info("Serving %s. States are kept in %s. For a client:", config.model, store.folder)
        printed_key = "$AGENTRL_API_KEY" if user_key else api_key  # the user's own key stays out of logs
        _print_client_environment(http_server.url_of(listener, config.host), printed_key)
        http_server.serve_forever(make_app(service, chat, api_key), listener)


def _print_client_environment(url: str, api_key: str) -> None:
    print(f"export TINKER_BASE_URL={url}")
    print(f"export TINKER_API_KEY={api_key}")
    print("export OPENAI_BASE_URL=$TINKER_BASE_URL/v1 OPENAI_API_KEY=$TINKER_API_KEY")
    print("export ANTHROPIC_BASE_URL=$TINKER_BASE_URL ANTHROPIC_API_KEY=$TINKER_API_KEY")
    print("export MINT_BASE_URL=$TINKER_BASE_URL MINT_API_KEY=$TINKER_API_KEY TINKER_TELEMETRY=0", flush=True)
