"""Gives a saved model the files of the published one that it was trained from.

transformers saves a config and a tokenizer in the terms of its own release, which other programs may not know.
"""

import json
import shutil
from pathlib import Path

from transformers.utils import cached_file

from agentrl.chat.loading import split_revision
from agentrl.episode import Json
from agentrl.model.loading import spell_out_rope_theta

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "special_tokens_map.json")
_LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")
_LOCAL_KEYS = (
    "_name_or_path",
    "name_or_path",
    "tokenizer_file",
    "special_tokens_map_file",
    "vocab_file",
    "merges_file",
)


def published_file(model: str, name: str) -> Path | None:
    """A file of a folder or a hub model, if it has one."""
    repository, revision = split_revision(model)
    try:
        return Path(cached_file(repository, name, revision=revision) or "")
    except OSError:
        return None


def restore_config(folder: Path, published: str) -> None:
    """A model that is saved as another class, such as the text part of a multimodal one, keeps its own config."""
    file = folder / "config.json"
    saved, original = _read(file), _read(published_file(published, file.name))
    sizes = [key for key, value in original.items() if type(value) is int and key in saved]
    if any(saved.get(key) != original.get(key) for key in ("model_type", "architectures", *sizes)):
        spell_out_rope_theta(file)
        return

    config = {key: value for key, value in original.items() if key != "quantization_config"}
    for key in [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]:
        config[key] = saved["dtype"]
    if saved.get("tie_word_embeddings") is False:  # an adapter on the head unties it
        config["tie_word_embeddings"] = False
    _write(file, config)


def restore_tokenizer(folder: Path, published: str) -> None:
    """For a tokenizer that training has not changed, but for its templates, which stay as they were saved."""
    file = folder / "tokenizer_config.json"
    saved, original = _read(file), _read(published_file(published, file.name))
    if original:
        _copy(_TOKENIZER_FILES, published, folder)
        config = {key: value for key, value in original.items() if key not in ("chat_template", "response_template")}
        _write(file, config | {key: saved[key] for key in saved.keys() & {"response_template"}})


def copy_licence(folder: Path, published: str) -> None:
    _copy(_LICENCE_FILES, published, folder)


def _copy(names: tuple[str, ...], published: str, folder: Path) -> None:
    for name in names:
        if file := published_file(published, name):
            shutil.copyfile(file, folder / name)


def _read(file: Path | None) -> Json:
    return json.loads(file.read_bytes()) if file else {}


def _write(file: Path, config: Json) -> None:
    public = {key: value for key, value in config.items() if key not in _LOCAL_KEYS}
    file.write_text(json.dumps(public, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
