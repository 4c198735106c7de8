"""Loads what a conversation needs of a model: its tokenizer, stop tokens and context length. No weights are read."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from agentrl.errors import InputError, brief
from agentrl.system.files.reading import read_text


class GenerationLimits(NamedTuple):
    """What a model's configs say about where generation must end."""

    stop_ids: list[int]
    context_length: int | None


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub name can be pinned to a commit, tag or branch, as NAME@REVISION. A folder's name is taken as it is."""
    if "@" not in name or Path(name).is_dir():
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision


def load_pretrained(loader: Any, name: str, **options: Any) -> Any:
    """`loader.from_pretrained`, for a name that may be pinned to a revision."""
    repository, revision = split_revision(name)
    if revision:
        options["revision"] = revision
    return loader.from_pretrained(repository, **options)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """The tokenizer of a folder or hub model. An adapter without one gets its base model's."""
    import transformers

    with explain_load_errors(name):
        has_tokenizer = (Path(name) / "tokenizer_config.json").is_file()
        source = name
        if not has_tokenizer:
            source = adapter_base(name) or name
        return load_pretrained(transformers.AutoTokenizer, source, trust_remote_code=trust_remote_code)


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    """The config of a folder or hub model, or of an adapter's base model."""
    import transformers

    with explain_load_errors(name):
        return load_pretrained(transformers.AutoConfig, adapter_base(name) or name, trust_remote_code=trust_remote_code)


def load_limits(name: str, trust_remote_code: bool = False) -> GenerationLimits:
    """The stop ids and context length of a folder or hub model, or of an adapter's base model."""
    import transformers

    config = load_config(name, trust_remote_code).get_text_config()
    stop_ids = _as_id_list(getattr(config, "eos_token_id", None))
    with contextlib.suppress(OSError):  # not every model has a generation config
        generation = load_pretrained(transformers.GenerationConfig, adapter_base(name) or name)
        stop_ids += _as_id_list(generation.eos_token_id)
    return GenerationLimits(stop_ids, getattr(config, "max_position_embeddings", None))


def adapter_base(name: str) -> str | None:
    """The base model, if `name` is a folder that holds an adapter."""
    config_path = Path(name) / "adapter_config.json"
    if not config_path.is_file():
        return None
    config = json.loads(read_text(config_path))
    if config.get("revision"):
        return f"{config['base_model_name_or_path']}@{config['revision']}"
    return config["base_model_name_or_path"]


def check_model_path(name: str) -> None:
    """Raises InputError for a folder that is missing or is a run, before anything slow is imported."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"model: there is no folder {name}")
    if Path(name, "run.json").is_file():
        raise InputError(f"model: {name} is a run. Pass its model, {Path(name, 'model')}, or one of its checkpoints.")


@contextlib.contextmanager
def explain_load_errors(name: str) -> Iterator[None]:
    """Turns any failure to load the model `name` into an InputError of one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, safetensors and transformers each raise their own kinds
        if "trust_remote_code" in str(error):
            raise InputError(f"model: {name} has its own Python code. To run it, pass --trust_remote_code.") from None
        if Path(name).is_dir():
            problem = f"cannot load the folder {name}"
        else:
            problem = f"there is no folder {name}, and cannot load the hub model {name}"
        raise InputError(f"model: {problem}. {brief(error)}") from error


def _as_id_list(eos_token_id: int | list[int] | None) -> list[int]:
    if eos_token_id is None:
        return []
    if isinstance(eos_token_id, list):
        return list(eos_token_id)
    return [eos_token_id]
