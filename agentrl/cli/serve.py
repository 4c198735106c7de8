"""agentrl serve"""

import contextlib
import importlib.util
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
from agentrl.errors import InputError
from agentrl.report.replay.export_model import is_adapter, write_model

log = logging.getLogger(__name__)


def run(flags: Sequence[str]) -> None:
    """Serve until the process is stopped."""
    config = parse_settings(ServeConfig, flags, "agentrl serve")
    if not importlib.util.find_spec("fastapi") or not importlib.util.find_spec("uvicorn"):
        raise InputError("serve needs its extra. In the repository, run: pip install '.[serve]'")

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
        write_model(Path(name), Path(scratch, "model"), "fp32")
        yield str(Path(scratch, "model"))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if _is_ipv6(host) else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_ipv6(host: str) -> bool:
    return ":" in host


def _serve(config: ServeConfig, model_path: str, listener: socket.socket, store: WeightsStore, user_key: str) -> None:
    import uvicorn

    from agentrl.api.model import Model
    from agentrl.api.tinker_server.app import make_app
    from agentrl.api.tinker_server.chat import ChatRoutes
    from agentrl.api.tinker_server.operations import TinkerService

    model = Model(
        model_path,
        device=config.compute.device,
        precision=config.compute.precision,
        micro_batch_tokens=config.compute.micro_batch_tokens,
        max_tokens=config.limits.tokens,
    )
    api_key = user_key or f"tml-{secrets.token_urlsafe(24)}"

    with contextlib.closing(TinkerService(model, config, store)) as service:
        chat = ChatRoutes(model, config.alias or config.model, config.template, service.worker, config.limits)
        log.info("Serving %s. States are kept in %s. For a client:", config.model, store.folder)
        printed_key = "$AGENTRL_API_KEY" if user_key else api_key  # the user's own key stays out of logs
        _print_client_environment(config.host, listener.getsockname()[1], printed_key)

        app = make_app(service, chat, api_key)
        server_config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1, timeout_keep_alive=120)
        uvicorn.Server(server_config).run([listener])


def _print_client_environment(host: str, port: int, api_key: str) -> None:
    if _is_ipv6(host):
        host = f"[{host}]"
    print(f"export TINKER_BASE_URL=http://{host}:{port}")
    print(f"export TINKER_API_KEY={api_key}")
    print("export OPENAI_BASE_URL=$TINKER_BASE_URL/v1 OPENAI_API_KEY=$TINKER_API_KEY")
    print("export ANTHROPIC_BASE_URL=$TINKER_BASE_URL ANTHROPIC_API_KEY=$TINKER_API_KEY")
    print("export MINT_BASE_URL=$TINKER_BASE_URL MINT_API_KEY=$TINKER_API_KEY TINKER_TELEMETRY=0", flush=True)
