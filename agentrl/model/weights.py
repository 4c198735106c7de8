"""A model and the part of it that is trained: loading, copying and saving."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from agentrl.chat.loading import adapter_base, split_revision
from agentrl.config.settings import ComputeSettings, LoraSettings
from agentrl.errors import InputError
from agentrl.model import loading
from agentrl.model.cpu import onednn
from agentrl.model.device import local_part
from agentrl.model.lora import Layers, add_adapters, fuse_adapters, merged_weight
from agentrl.model.quantize import quantize_linear_layers
from agentrl.model.support import refusing_on_failure
from agentrl.model.towers import unused_parameters

ADAPTERS_PREFIX = "adapters/"  # before the names of `unsaved_adapters` in a checkpoint's trainer state


class Weights:
    """A transformers model, with LoRA adapters unless `lora.rank` is 0.

    `name` is a folder or a model on the hub. If that model is loaded already, pass it as `base` to share its weights.
    With `frozen`, a model without adapters is only sampled from, so its weights can be in half precision.

    Attributes:
        model: the transformers model. Any adapters are inside it.
        parameters: the weights that are trained, by name: the adapters, or else all that text reaches.
        dtype: the precision in which the model computes.
    """

    def __init__(
        self,
        name: str,
        lora: LoraSettings,
        compute: ComputeSettings,
        base: Any = None,
        layers: Layers | None = None,
        *,
        trust_remote_code: bool = False,
        frozen: bool = False,
    ) -> None:
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.lora = lora
        self.compute = compute
        self.trust_remote_code = trust_remote_code
        self.device, self.dtype = loading.choose_device(compute)

        if base is None:
            # Trained weights stay in fp32, where small updates don't round away. Frozen ones can be half.
            weight_dtype = self.dtype if lora.rank or frozen else torch.float32
            keep_lora = frozen and self.device.type == "cpu" and self.dtype == torch.float32
            self.model = loading.load_model(self.name, weight_dtype, trust_remote_code, keep_lora)
            fuse_adapters(self.model)
            if lora.quantize:
                quantize_linear_layers(self.model, self.device)
            self.model.to(self.device)
        else:
            self.model = loading.copy_sharing_weights(base)
        onednn.tune_linear_layers(self.model)
        with refusing_on_failure(self.name), self.autocast():
            unused = unused_parameters(self.model)

        self._peft_model = None
        if lora.rank:
            self._peft_model = add_adapters(self.model, lora, layers or Layers(), unused, split_revision(self.name)[1])
        else:
            for parameter in self.model.parameters() if frozen else unused:
                parameter.requires_grad_(False)
        self.parameters = trainable_parameters(self.model)
        self.model.eval()  # no dropout: the trainer must see the distribution that was sampled from

    def autocast(self) -> torch.autocast:
        """The context in which the model computes in its precision."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the trained weights alone: with LoRA, just the adapters."""
        return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def scale_change(self, snapshot: Mapping[str, Tensor], factor: float) -> None:
        """Multiply each weight's change since the snapshot, which may be on another device. At 0 it is undone."""
        for name, parameter in self.parameters.items():
            current = local_part(parameter)
            earlier = local_part(snapshot[name]).to(current.device)
            current.copy_(earlier.lerp(current, factor) if factor else earlier)

    @torch.no_grad()
    def assign(self, values: Mapping[str, Tensor]) -> None:
        """Overwrite each trained weight with the value of its name."""
        for name, parameter in self.parameters.items():
            parameter.copy_(values[name])

    @contextlib.contextmanager
    def swap_weights(self, snapshot: dict[str, Tensor]) -> Iterator[None]:
        """Run with a snapshot's weights, and without gradients. The current weights come back afterwards."""
        with torch.no_grad(), contextlib.ExitStack() as undo:
            for name, parameter in self.parameters.items():
                current = local_part(parameter)
                replacement = local_part(snapshot[name])
                sharded = current is not parameter
                if sharded or replacement.device != current.device:
                    # Copy the values. FSDP holds on to the memory itself, and a snapshot that is kept on the CPU has no
                    # room on the device.
                    backup = current.to(replacement.device, copy=True)
                    undo.callback(current.copy_, backup)
                    current.copy_(replacement)
                else:
                    undo.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = replacement
            yield
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)  # FSDP's own streams may still be reading what is put back next

    @torch.no_grad()
    def served_weights(self) -> dict[str, Tensor]:
        """A copy of all weights on the CPU, with the adapters merged, as a server would read it from a saved model."""
        weights = revert_weight_conversion(self.model, self._merged_state_dict())
        return {name: value.to("cpu", self.dtype, copy=True).contiguous() for name, value in weights.items()}

    def add_stop_ids(self, ids: Iterable[int]) -> None:
        """Make the saved model stop at these tokens too, wherever it is run."""
        loading.add_stop_ids(self.model, ids)

    def save(self, folder: Path) -> None:
        """Save the adapter if it can name its base model, or else the whole model."""
        if self._peft_model is None or self._started_from_adapter():
            self.save_merged(folder)
        else:
            self.save_adapter(folder)

    @torch.no_grad()
    def save_merged(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Save the whole model in transformers' format, with the adapters merged."""
        weights = {name: value.to(dtype or value.dtype) for name, value in self._merged_state_dict().items()}
        self.model.save_pretrained(folder, state_dict=weights)
        loading.spell_out_rope_theta(Path(folder, "config.json"))
        # Trained weights are kept in fp32, which SGLang would run in fp16, whatever precision they were trained in.
        loading.edit_config(Path(folder, "config.json"), dtype=str(dtype or self.dtype).removeprefix("torch."))

    def save_adapter(self, folder: Path) -> None:
        """Save the adapter alone, in peft's format."""
        assert self._peft_model is not None
        self._peft_model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card

    def unsaved_adapters(self) -> dict[str, Tensor]:
        """The adapters, if `save` merges them into the weights. They can't be had back from those to resume a run."""
        if self._peft_model is None or not self._started_from_adapter():
            return {}
        return {ADAPTERS_PREFIX + name: value for name, value in self.snapshot().items()}

    @torch.no_grad()
    def restore(self, checkpoint: Path) -> None:
        """Load the trained weights from a checkpoint's folder."""
        if self._peft_model is None:
            saved = dict(loading.load_model(str(checkpoint), torch.float32, self.trust_remote_code).named_parameters())
        elif self._started_from_adapter():
            state = load_file(checkpoint / "trainer" / "state.safetensors")
            saved = {name.removeprefix(ADAPTERS_PREFIX): value for name, value in state.items()}
        else:
            peft.set_peft_model_state_dict(self._peft_model, load_file(checkpoint / "adapter_model.safetensors"))
            return

        missing = self.parameters.keys() - saved.keys()
        if missing:
            raise InputError(f"{checkpoint} lacks {min(missing)}. Start a new run from it with --model.")
        self.assign(saved)

    def _started_from_adapter(self) -> bool:
        """Whether the base weights have an earlier adapter merged in. If so, they exist under no name."""
        return bool(adapter_base(self.name))

    def _merged_state_dict(self) -> dict[str, Tensor]:
        """The plain model's state dict, with the adapters added in. This model's own weights are not touched."""
        weights = {}
        for name, value in self.model.state_dict().items():
            is_quantization_scale = ".weight." in name
            if ".lora_" not in name and not is_quantization_scale:
                weights[_plain_name(name)] = value
        for name, module in self.model.named_modules():
            if isinstance(module, LoraLayer):
                adapted = getattr(module, "parameter_name", "weight")  # stacked experts have names of their own
                weights[_plain_name(f"{name}.{adapted}")] = merged_weight(module).detach().cpu()
        return weights


def _plain_name(name: str) -> str:
    """A weight's name in the model without adapters."""
    return name.replace(".base_layer", "")


def trainable_parameters(model: torch.nn.Module) -> dict[str, Tensor]:
    """The model's parameters that are not frozen, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
