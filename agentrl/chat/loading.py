"""Loads what a conversation needs of a model. No weights are read."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentrl.errors import InputError, brief


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and transformers each have their own kinds
        what = (
            "cannot load the folder"
            if Path(name).is_dir()
            else f"there is no folder {name}, and cannot load the hub model"
        )
        raise InputError(f"model: {what} {name}. {brief(error)}") from error


def adapter_base(name: str) -> str | None:
    """The base model, if `name` is a folder that holds an adapter."""
    file = Path(name) / "adapter_config.json"
    return json.loads(file.read_text())["base_model_name_or_path"] if file.is_file() else None


def check_model_path(name: str) -> None:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"model: there is no folder {name}")
    if Path(name, "run.json").is_file():
        raise InputError(f"model: {name} is a run. Pass its model, {Path(name, 'model')}, or one of its checkpoints.")


def load_tokenizer(name: str) -> Any:
    import transformers

    with explained(name):
        own = (Path(name) / "tokenizer_config.json").is_file()
        source = name if own else adapter_base(name) or name
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def load_limits(name: str) -> tuple[list[int], int | None]:
    """The stop ids of the model's configs, and its context length."""
    import transformers

    with explained(name):
        base = adapter_base(name) or name
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False).get_text_config()
    stops = [getattr(config, "eos_token_id", None)]
    with contextlib.suppress(OSError):
        stops.append(transformers.GenerationConfig.from_pretrained(base).eos_token_id)
    ids = [token for stop in stops if stop is not None for token in (stop if isinstance(stop, list) else [stop])]
    return ids, getattr(config, "max_position_embeddings", None)
