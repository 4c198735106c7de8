"""Decides where a stored run continues, and names what has changed since it stopped."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from agentrl.config.applications import applications
from agentrl.config.config import SERVER_ENGINES, Config, all_settings
from agentrl.data.sampler import SamplerState
from agentrl.episode import Json, Task
from agentrl.errors import InputError
from agentrl.runs.checkpoints import Checkpoints, Position, read_sampler_state
from agentrl.runs.folder import RunFolder
from agentrl.runs.inputs import with_full_paths

log = logging.getLogger(__name__)

# Settings that start like this change what is shown, kept or waited for, but not what is learned.
HARMLESS_PREFIXES = (
    "out",
    "resume",
    "trust_remote_code",
    "debug",
    "show_sample",
    "track",
    "checkpoint.",
    "eval.",
    *(f"{engine}." for engine in SERVER_ENGINES),
    "parallel.",
    "tool.workers",
    "rollout.timeout",
    *(f"{llm}.{name}" for llm in ("judge", "user", "teacher") for name in ("key_env", "concurrency")),
    "api.",
    "compute.offload",
)
# Settings that start like this can never change, because the checkpoint would not fit.
FIXED_PREFIXES = ("model", "template", "lora.")
# Another version of these may compute other results.
COMPARED_PACKAGES = ("torch", "transformers")

Changes = dict[str, str]  # from what changed to how, as in {"steps": "10 -> 20"}


@dataclass(frozen=True)
class ResumePoint:
    """Where training begins. The defaults are those of a new run."""

    position: Position = field(default_factory=Position)
    checkpoint: Path | None = None
    changes: tuple[Json, ...] = ()  # all that were made since the run first began, as run.json lists them
    sampler_state: SamplerState = field(default_factory=SamplerState)
    has_changed: bool = False  # whether this very start changes what is learned, other than for how long

    @property
    def has_changed_since_checkpoint(self) -> bool:
        """Like `has_changed`, but it also counts earlier starts that ended before they saved."""
        return any(change["step"] >= self.position.step and change["name"] != "steps" for change in self.changes)


def find_start(
    folder: RunFolder, checkpoints: Checkpoints, config: Config, digests: Json, tasks: Iterable[Task]
) -> ResumePoint:
    """Finds the last whole checkpoint, and checks that the run can continue from it with `config`.

    `digests` are of the files that the settings name, and `tasks` those to train on. The folder is only read.
    """
    if not folder.resumed:
        if config.resume:
            log.info("%s holds no run yet, so this is its start.", folder.path)
        return ResumePoint()

    from agentrl.config.parsing import parse_config  # late, since `make gpu` runs on hosts without its parser

    stored = with_full_paths(parse_config([], base=folder.path / "config.yaml"))
    position, checkpoint = checkpoints.latest(stored.checkpoint.every)
    changes = _changed_settings(stored, config)

    _refuse_changes(changes, _fixed_prefixes(stored, config, position))
    if config.steps < position.step:
        raise InputError(f"steps: the run is at step {position.step} already")
    if not checkpoint and folder.info.get("finished") is not None:
        raise InputError(f"the run has no checkpoint to go on from. Start a new one with --model {folder.path}/model.")

    changes.update(_changed_files(folder.info.get("digests", {}), digests))
    changes.update(_changed_packages(folder.info["packages"]))
    if changes:
        listed = "; ".join(f"{name}: {change}" for name, change in changes.items())
        log.warning("From here on the run differs from an unbroken one. Changed: %s.", listed)

    history = list(folder.info.get("changes", ()))
    for name, change in changes.items():
        history.append({"step": position.step, "name": name, "change": change})

    if checkpoint:
        log.info("Resuming after %s.", position)
        sampler_state = read_sampler_state(checkpoint, stored.batch, () if _has_other_rows(changes, config) else tasks)
    else:
        log.info("There is no checkpoint: starting over.")
        sampler_state = SamplerState()
    return ResumePoint(position, checkpoint, tuple(history), sampler_state, bool(changes.keys() - {"steps"}))


def _has_other_rows(changes: Changes, config: Config) -> bool:
    """Whether a task's id may now be another task's."""
    return bool(changes.keys() & {"data", "mix", *(source.data for source in config.sources().values())})


def _harmless_prefixes() -> tuple[str, ...]:
    prefixes = list(HARMLESS_PREFIXES)
    for name, application in applications().items():
        prefixes += [f"{name}.{setting}" for setting in application.harmless_on_resume]
    return tuple(prefixes)


def _fixed_prefixes(stored: Config, config: Config, position: Position) -> tuple[str, ...]:
    """The settings that can't change any more at this position."""
    prefixes = list(FIXED_PREFIXES)
    rl_has_begun = position.step > 0
    if rl_has_begun or position.warm_step > config.warm_start.num_steps:
        prefixes.append("warm_start.steps")
    if position > Position() and _held_out_share(config) > _held_out_share(stored):
        prefixes.append("held-out share")  # tasks that were trained on would be evaluated
    if rl_has_begun and not stored.loss.beta:
        prefixes.append("loss.beta")  # no reference model was kept
    if rl_has_begun and stored.loss.has_critic:
        prefixes.append("critic.model")
    return tuple(prefixes)


def _refuse_changes(changes: Changes, fixed_prefixes: tuple[str, ...]) -> None:
    refused = [f"{name} ({change})" for name, change in changes.items() if name.startswith(fixed_prefixes)]
    if refused:
        listed = ", ".join(refused)
        raise InputError(f"this run can't go on with another {listed}. Start a new one from its checkpoint.")


def _changed_settings(stored: Config, config: Config) -> Changes:
    """The changes of settings that alter what is learned."""
    harmless = _harmless_prefixes()
    changes = {}
    for old, new in zip(all_settings(stored), all_settings(config), strict=True):
        if old.value != new.value and not old.name.startswith(harmless):
            changes[old.name] = f"{old.value} -> {new.value}"

    # Unset, the number of supervised steps follows from warm_start.data.
    changes.pop("warm_start.steps", None)
    if stored.warm_start.num_steps != config.warm_start.num_steps:
        changes["warm_start.steps"] = f"{stored.warm_start.num_steps} -> {config.warm_start.num_steps}"

    # The eval settings are harmless, except where they take tasks out of the training data.
    old_share = _held_out_share(stored)
    new_share = _held_out_share(config)
    if old_share != new_share:
        changes["held-out share"] = f"{old_share} -> {new_share}"
    return changes


def _held_out_share(config: Config) -> float:
    return max(config.held_out_share(source) for source in config.sources().values())


def _changed_files(stored_digests: Json, digests: Json) -> Changes:
    changes = {}
    for path, stored_digest in stored_digests.items():
        if path in digests and digests[path] != stored_digest:
            changes[path] = "its content differs"
    return changes


def _changed_packages(stored_versions: Json) -> Changes:
    changes = {}
    for package in COMPARED_PACKAGES:
        version = metadata.version(package)
        if version != stored_versions[package]:
            changes[package] = f"{stored_versions[package]} -> {version}"
    return changes
