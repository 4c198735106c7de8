"""Turns a run's policy, or a saved adapter, into a plain model."""

from pathlib import Path

from agentrl.chat.loading import adapter_base, load_tokenizer
from agentrl.chat.template import Chat
from agentrl.errors import InputError
from agentrl.runs.best import best_step
from agentrl.runs.checkpoints import Checkpoints
from agentrl.runs.records import read_info, read_metrics
from agentrl.system.files.atomic import atomic


def is_adapter(folder: Path) -> bool:
    """Whether the folder holds a saved LoRA adapter."""
    return bool(adapter_base(str(folder)))


def find_best_step(run: Path) -> int:
    """That of the run's best evaluation."""
    read_info(run)  # refuses what is not a run folder
    step = best_step(read_metrics(run))
    if step is None:
        raise InputError(f"{run} has no evaluation, and so no best step. See --eval.data and --eval.every.")
    return step


def find_weights(run: Path, step: int | None) -> Path:
    """The checkpoint of that step. By default the run's result or, while it is unfinished, its last checkpoint.

    `run` may also be a saved adapter, which is its own weights.
    """
    if is_adapter(run):
        return run
    if step is None and read_info(run).get("finished") is not None and (run / "model").is_dir():
        return run / "model"
    if step is not None and read_info(run).get("best") == step and (run / "best").is_dir():
        return run / "best"

    checkpoints = Checkpoints(run / "checkpoints", 0).by_position()
    paths_by_step = {position.step: path for position, path in checkpoints.items()}
    if step is None and paths_by_step:
        step = max(paths_by_step)
    if step in paths_by_step:
        return paths_by_step[step]

    wanted = "checkpoint" if step is None else f"checkpoint of step {step}"
    steps = ", ".join(map(str, paths_by_step))
    available = f"steps {steps}" if steps else "none"
    raise InputError(f"{run} has no {wanted}. It has {available}.")


def write_model(source: Path, target: Path, precision: str, trust_remote_code: bool = False) -> None:
    """Writes the model in `source` and its tokenizer to `target`, with any adapters merged into the weights."""
    import torch

    from agentrl.model.loading import DTYPES, add_stop_ids, load_model

    # Adapters are added in at full precision, so that only the sum is rounded.
    model = load_model(str(source), torch.float32, trust_remote_code).to(DTYPES[precision])
    add_stop_ids(model, _turn_end_ids(source, trust_remote_code))
    with atomic(target) as partial:
        model.save_pretrained(partial)
        load_tokenizer(str(source), trust_remote_code).save_pretrained(partial)


def _turn_end_ids(source: Path, trust_remote_code: bool) -> frozenset[int]:
    """The tokens with which the saved chat template ends a turn. An adapter has no generation config to list them."""
    tokenizer = load_tokenizer(str(source), trust_remote_code)
    if not tokenizer.chat_template:
        return frozenset()
    try:
        return Chat(tokenizer).turn_end_ids
    except InputError:  # an adapter from the token-level API may have been trained without it
        return frozenset()
