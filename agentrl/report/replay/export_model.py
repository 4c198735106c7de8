"""Turns a run's policy, or a saved adapter, into a plain model in a folder like that of the published one."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agentrl.chat.loading import adapter_base, load_config, load_tokenizer
from agentrl.chat.response_template import find_response_template
from agentrl.chat.template import Chat
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.report.replay.export_card import model_card
from agentrl.runs.best import best_step
from agentrl.runs.checkpoints import Checkpoints
from agentrl.runs.episodes import read_stored
from agentrl.runs.lineage import CARD_FILE, ancestors, place_in_run
from agentrl.runs.records import episode_files, read_info, read_metrics
from agentrl.system.files.atomic import atomic

log = logging.getLogger(__name__)

MAX_SHARE_LOST = 0.02  # of the training, to rounding
MAX_TOOLS = 200  # that an export knows of. With more, each task has brought its own.


class Exported(NamedTuple):
    """What is known of a model that was written."""

    precision: str
    chat: Chat | None  # None if it has no template that takes tools
    tools: Sequence[Json]  # that its run offered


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


def write_merged(source: Path, target: Path) -> None:
    """Writes just what agentrl itself needs to load an adapter as a plain model."""
    import torch

    from agentrl.model.loading import add_stop_ids, load_model

    model = load_model(str(source), torch.float32)
    if chat := _load_chat(source, trust_remote_code=False):
        add_stop_ids(model, chat.turn_end_ids)
    model.save_pretrained(target)
    load_tokenizer(str(source)).save_pretrained(target)


def write_model(source: Path, target: Path, precision: str | None, trust_remote_code: bool = False) -> Exported:
    """Writes the model in `source` to `target`, with any adapters merged into the weights.

    Without a `precision` it has that of the published model, unless that would round its training away.
    """
    import torch

    from agentrl.model import published
    from agentrl.model.loading import DTYPES, add_stop_ids, load_model

    names = ancestors(source)
    base = next((name for name in reversed(names) if _can_load(name, trust_remote_code)), None)
    # Adapters are added in at full precision, so that only the sum is rounded.
    model = load_model(str(source), torch.float32, trust_remote_code)
    precision, about_precision = _choose_precision(model, base, precision, trust_remote_code)
    model.to(DTYPES[precision])

    tokenizer = load_tokenizer(str(source), trust_remote_code)
    chat = _load_chat(source, trust_remote_code)
    if chat:
        add_stop_ids(model, chat.turn_end_ids)  # an adapter has no generation config to list them
        tokenizer.chat_template = _for_llama_cpp(tokenizer.chat_template)
        tokenizer.response_template = find_response_template(chat)
        _warn_of_limits(chat, tokenizer.response_template)

    trained = place_in_run(source)
    tools = _offered_tools(trained.run) if trained else []
    with atomic(target) as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        published.restore_config(partial, base or str(partial))
        if base:
            published.copy_licence(partial, base)
            if _has_same_tokens(tokenizer, base, trust_remote_code):
                published.restore_tokenizer(partial, base)
        # A name that no longer loads may be a private path.
        card = model_card(base if [base] == names[-1:] else None, trained, tools, about_precision)
        (partial / CARD_FILE).write_text(card, encoding="utf-8")
    return Exported(precision, chat, tools)


def _choose_precision(model: Any, base: str | None, wanted: str | None, trust_remote_code: bool) -> tuple[str, str]:
    """Its name, and what the model card says of it."""
    from agentrl.model.loading import DTYPES, load_model
    from agentrl.model.rounding import sample_weights, share_lost

    precision = wanted or _published_precision(base, trust_remote_code)
    if not base or precision == "fp32":
        return precision, f"Its weights are in {precision}."

    # In its own precision, the base model is only mapped into memory.
    before = sample_weights(load_model(base, DTYPES[_published_precision(base, trust_remote_code)], trust_remote_code))
    after = sample_weights(model)
    lost = {name: share_lost(before, after, DTYPES[name]) for name in ("bf16", "fp16")}
    loss = f"{precision} rounds away {lost[precision]:.0%} of what training changed"
    if lost[precision] <= MAX_SHARE_LOST:
        return precision, f"Its weights are in {precision}."
    if wanted:
        log.warning("%s. Without --precision, all of it is kept.", loss)
        return precision, f"Its weights are rounded: {loss}."

    log.warning(
        "The published model's %s, so this one is in fp32, and twice as large. Serve it in fp32 too.%s",
        loss,
        f" --precision fp16 would lose {lost['fp16']:.0%}." if precision == "bf16" else "",
    )
    return "fp32", f"Its weights are in fp32. Run it so, since {loss}."


def _published_precision(base: str | None, trust_remote_code: bool) -> str:
    from agentrl.model.loading import DTYPES
    from agentrl.model.support import quantization_method

    if not base:
        return "fp32"
    config = load_config(base, trust_remote_code)
    dtype = config.dtype or config.get_text_config().dtype
    return next((name for name in DTYPES if DTYPES[name] == dtype), "bf16" if quantization_method(config) else "fp32")


def _can_load(name: str, trust_remote_code: bool) -> bool:
    """A run without adapters has all its weights, so its base model may be gone."""
    try:
        load_config(name, trust_remote_code)
    except InputError:
        return False
    return True


def _has_same_tokens(tokenizer: Any, base: str, trust_remote_code: bool) -> bool:
    try:
        original = load_tokenizer(base, trust_remote_code)
    except InputError:
        return False
    return (original.get_vocab(), original.eos_token) == (tokenizer.get_vocab(), tokenizer.eos_token)


def _load_chat(source: Path, trust_remote_code: bool) -> Chat | None:
    """An adapter from the token-level API may have been trained without a template, or with one that has no tools."""
    tokenizer = load_tokenizer(str(source), trust_remote_code)
    template = tokenizer.chat_template
    try:
        chat = Chat(tokenizer) if template else None
    except InputError:
        return None
    return chat if tokenizer.chat_template == template else None


def _for_llama_cpp(template: Any) -> Any:
    """Runs of 0.1.0 hold a ChatML template with one filter that llama.cpp lacks. This one renders the same text."""
    if isinstance(template, str):
        return template.replace("{%- if schema | reject(", "{%- if schema.keys() | list | reject(")
    return template


def _warn_of_limits(chat: Chat, response_template: Json | None) -> None:
    if not response_template:
        log.warning("tokenizer.parse_response can't read this model's calls with this release of transformers.")
    if not chat.dialect.shows_tools:
        log.warning("The chat template does not show tools. A client must list them in the system message, as we did.")


def _offered_tools(run: Path) -> list[Json]:
    """Those of the run's last training step and last evaluation, in the order in which they were first offered."""
    tools: dict[str, Json] = {}
    for path in {file.phase: file.path for file in episode_files(run)}.values():
        for stored in read_stored(path):
            for tool in stored.line["tools"]:
                tools.setdefault(tool["function"]["name"], tool)
    return list(tools.values())[:MAX_TOOLS]
