"""A saved adapter: a peft folder, with its description and its optimizer in trainer/. Nothing in it is a pickle."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from agentrl.chat.loading import adapter_base
from agentrl.config.settings import LoraSettings
from agentrl.errors import InputError
from agentrl.model.lora import Layers
from agentrl.model.policy import Policy
from agentrl.system.files.atomic import atomic, write_lines
from agentrl.system.files.reading import file_digest

DEFAULT_ALPHA = 32.0
FORMAT_VERSION = 1
INFO_FILE = "trainer/adapter.json"
OPTIMIZER_FILE = "trainer/state.safetensors"


@dataclass(frozen=True)
class AdapterShape:
    """An adapter's rank, alpha and layers. Adapters of one shape can take each other's weights."""

    lora: LoraSettings
    layers: Layers

    def __str__(self) -> str:
        layers = ", ".join(name for name, trained in vars(self.layers).items() if trained)
        return f"rank {self.lora.rank} and alpha {self.lora.alpha:g} on {layers}"


def new_shape(rank: int, alpha: float, layers: Layers) -> AdapterShape:
    """The shape that a user asks for. Raises InputError."""
    if rank < 1 or not alpha > 0 or not (layers.attention or layers.mlp or layers.unembed):
        raise InputError("an adapter needs a rank of at least 1, an alpha above 0, and some layers to train")
    return AdapterShape(LoraSettings(rank, alpha), layers)


def write_adapter(
    folder: Path, policy: Policy, shape: AdapterShape, base_fingerprint: str, optimizer_state: dict[str, Tensor] | None
) -> None:
    """Writes the whole folder or nothing."""
    if not _may_replace(folder):
        raise InputError(f"{folder} exists and is no saved adapter, so it is not replaced")

    with atomic(folder) as partial:
        policy.save(partial)
        (partial / "trainer").mkdir()
        if optimizer_state is not None:
            save_file(optimizer_state, partial / OPTIMIZER_FILE)

        digests = {str(file.relative_to(partial)): file_digest(file) for file in partial.rglob("*.safetensors")}
        info = {
            "version": FORMAT_VERSION,
            "model": policy.name,
            "base": base_fingerprint,
            **dataclasses.asdict(shape),
            "files": digests,
        }
        write_lines(partial / INFO_FILE, [info])


def _may_replace(path: Path) -> bool:
    """Whether there is nothing at the path, or an empty folder, or an earlier save."""
    if not path.exists() or (path / INFO_FILE).is_file():
        return True
    if path.is_file():
        return False
    return not any(path.iterdir())


def read_shape(folder: Path, base_fingerprint: str) -> AdapterShape:
    """The shape of a saved adapter. It also checks that the files are whole, and were trained on this base model."""
    if not (folder / INFO_FILE).is_file():
        message = f"there is no saved adapter of a LoraPolicy in {folder}"
        if adapter_base(str(folder)):
            message += f". For another's, start from its merged model: agentrl export {folder} --model DIR"
        raise InputError(message)

    try:
        info = json.loads((folder / INFO_FILE).read_bytes())
        if info["version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a later release of agentrl. Upgrade to load it.")
        if info["base"] != base_fingerprint:
            raise InputError(f"{folder} was trained on another model, {info['model']}")
        for name, digest in info["files"].items():
            if file_digest(folder / name) != digest:
                raise InputError(f"{folder} is damaged: its weights are not as they were written")
        return AdapterShape(LoraSettings(**info["lora"]), Layers(**info["layers"]))
    except InputError:  # it is a ValueError too
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder} is damaged ({type(error).__name__})") from None


def read_optimizer_state(folder: Path) -> dict[str, Tensor]:
    """Adam's state, if it was saved with the adapter."""
    if not (folder / OPTIMIZER_FILE).is_file():
        raise InputError(f"{folder} was saved without its optimizer")
    return load_file(folder / OPTIMIZER_FILE)
