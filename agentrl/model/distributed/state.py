"""A trainer's state on disk. Each rank writes its shards, and any number of ranks can read them."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.tensor import DTensor


def write_state(folder: Path, state: Mapping[str, Tensor], is_lead: bool) -> None:
    """All ranks call it. The shards are safetensors, since the default writer's index is a pickle."""
    sharded = {name: value for name, value in state.items() if isinstance(value, DTensor)}
    if is_lead:
        plain = {name: value for name, value in state.items() if name not in sharded}
        save_file(plain, folder / "state.safetensors")
    if sharded:
        writer = dcp.HuggingFaceStorageWriter(str(folder / "shards"), save_distributed=True)
        dcp.save(sharded, storage_writer=writer)


def read_state(folder: Path, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The saved state. A value that belongs to one of the `parameters` is sharded as that parameter is."""
    state = load_file(folder / "state.safetensors")
    if not (folder / "shards").is_dir():
        return state

    reader = dcp.HuggingFaceStorageReader(str(folder / "shards"))
    sharded = {}
    for name in reader.read_metadata().state_dict_metadata:
        parameter = _parameter_of(name, parameters)
        if parameter is not None:
            sharded[name] = torch.empty_like(parameter, requires_grad=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*single process")
        dcp.load(sharded, storage_reader=reader, no_dist=True)
    return state | sharded


def _parameter_of(name: str, parameters: Mapping[str, Tensor]) -> Tensor | None:
    """A saved value is named NAME, reference/NAME or adam/exp_avg/NAME, where NAME may have a slash of its own."""
    for prefixes in range(3):
        candidate = name.split("/", prefixes)[-1]
        if candidate in parameters:
            return parameters[candidate]
    return None
