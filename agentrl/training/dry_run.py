"""--dry_run: makes a run's checks, plays a small part of it in a temporary folder, and scales up what that cost."""

import dataclasses
import logging
import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from agentrl.config.config import Config
from agentrl.data.sampler import SamplerState
from agentrl.episode import Episode, Json
from agentrl.errors import InputError
from agentrl.model.distributed import interrupts
from agentrl.model.tree.trie import count_distinct_tokens
from agentrl.rollout.fixed_policies import POLICIES, Earnings, try_fixed_policies
from agentrl.runs.episodes import read_episodes
from agentrl.runs.folder import require_unused
from agentrl.runs.monitor.durations import format_duration
from agentrl.runs.monitor.metrics import mean_reward, success_metrics
from agentrl.runs.monitor.trackers import check_installed
from agentrl.runs.records import Decode, episode_files, read_metrics
from agentrl.system.memory import MemoryMeter
from agentrl.training.evaluation.tables import format_number, format_table
from agentrl.training.loading import LoadedRun, RunInput, RunPlace, load_run, read_input
from agentrl.training.run import open_place, train_loaded
from agentrl.training.setup.env_tasks import check_every_task
from agentrl.training.setup.sampling import Inference

log = logging.getLogger(__name__)

# The size of the trial. The warm start decides how long episodes are, so a short one is played whole.
TRIAL_WARM_STEPS = 24
TRIAL_EPISODES = 64
TRIAL_HELD_OUT = 32
FIXED_POLICY_TASKS = 12
GB = 1e9


class _Trial:
    """A small part of the run, and what was seen of it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.prompt = ""
        self.history: Sequence[Json] = ()
        self.episodes: dict[str, list[Episode]] = {}  # by phase
        self.scales: dict[str, float] = {}  # by phase: how many times as many tasks the whole run has in a step
        self.warm_steps = 0  # of the whole run
        self.other_seconds = 0.0  # outside its steps
        self.device = "cpu"
        self.cache_bytes_per_token = 0
        self.earnings: dict[str, Earnings] = {}  # by fixed policy
        self.checked_tasks = 0  # by their environment's `check_task`
        self._trial_only_seconds = 0.0
        self._decode: Decode | None = None

    def seconds(self, phase: str) -> list[float]:
        return [line["seconds"] for line in self.history if line["phase"] == phase]

    def play(self) -> None:
        if self.config.parallel.launcher == "ray":
            raise InputError("dry_run: start it without Ray's settings. It estimates a run on one device.")
        began = time.perf_counter()
        with open_place(self.config) as place:
            if place.ranks.world_size > 1:
                raise InputError("dry_run: start it without torchrun. It estimates a run on one device.")
            run = read_input(self.config, place)
            self._check_tasks(run)
            log.info("Trying a small part of the run, in a temporary folder. The model's calls really run.")
            interrupts.run(self._train(run, place))
        self.history = read_metrics(place.path)
        in_steps = sum(line["seconds"] for line in self.history)
        self.other_seconds = time.perf_counter() - began - in_steps - self._trial_only_seconds

        self.episodes = {file.phase: list(read_episodes(file.path)) for file in episode_files(place.path)}
        played = [episode for episodes in self.episodes.values() for episode in episodes]
        if self._decode and played and not self.prompt:  # only an agent knows its prompts
            self.prompt = self._decode(played[0].all_turns[0].prompt_ids)

    def _check_tasks(self, run: RunInput) -> None:
        began = time.perf_counter()
        for name, source in run.config.sources().items():
            held_out = [task for task in run.pools.held_out if task.env == name]
            tasks = [*run.pools.train.get(name, ()), *held_out]
            self.checked_tasks += check_every_task(source, tasks)
        self._trial_only_seconds += time.perf_counter() - began

    async def _train(self, run: RunInput, place: RunPlace) -> None:
        async with load_run(run, place) as loaded:
            await train_loaded(await self._shorten(loaded), place)
            if self.config.steps and not self.config.loss.offline:
                await self._try_fixed_policies(loaded)

    async def _try_fixed_policies(self, loaded: LoadedRun) -> None:
        began = time.perf_counter()
        drawn, _ = loaded.tasks.sampler.draw(FIXED_POLICY_TASKS, SamplerState())
        tasks = list({id(task): task for task in drawn}.values())
        self.earnings = await try_fixed_policies(loaded.inference.runner, tasks, self.config.tool.try_all)
        self._trial_only_seconds += time.perf_counter() - began

    async def _shorten(self, loaded: LoadedRun) -> LoadedRun:
        config, tasks, inference = loaded.input.config, loaded.tasks, loaded.inference
        group = 1 if config.loss.offline else config.group
        short_config = dataclasses.replace(
            config,
            steps=min(config.steps, 1),
            batch=min(config.batch, math.ceil(TRIAL_EPISODES / group)),
            warm_start=dataclasses.replace(config.warm_start, steps=min(config.warm_start.num_steps, TRIAL_WARM_STEPS)),
            critic=dataclasses.replace(config.critic, warmup=0),
            optim=dataclasses.replace(config.optim, minibatch=0),  # so that its micro-batches are as full as the run's
        )
        short_tasks = dataclasses.replace(
            tasks,
            warm_start_batches=tasks.warm_start_batches[:TRIAL_WARM_STEPS],
            held_out=tasks.held_out[:TRIAL_HELD_OUT],
            held_out_recorded=tasks.held_out_recorded[:TRIAL_HELD_OUT],
        )
        held_out = len(tasks.held_out or tasks.held_out_recorded)
        self.scales = {"train": config.batch / short_config.batch, "eval": max(1.0, held_out / TRIAL_HELD_OUT)}
        self.warm_steps = len(tasks.warm_start_batches)

        self.device = inference.policy.device.type
        self.cache_bytes_per_token = _cache_bytes_per_token(inference) if config.engine == "local" else 0
        self._decode = inference.runner.chat.codec.decode
        if not config.agent.is_set:
            [task], _ = tasks.sampler.draw(1, SamplerState())
            self.prompt = self._decode(await inference.runner.first_prompt(task))
        short_input = dataclasses.replace(loaded.input, config=short_config)
        return dataclasses.replace(loaded, input=short_input, tasks=short_tasks)


def dry_run(config: Config) -> str:
    """Returns a prompt, what fixed policies earn, and the estimates. Raises what the run would at its start."""
    if config.out and not config.resume:
        require_unused(Path(config.out).expanduser())
    check_installed(config.track)
    with tempfile.TemporaryDirectory(prefix="agentrl-") as scratch, MemoryMeter() as memory:
        trial = _Trial(_confined(config, Path(scratch) / "trial"))
        trial.play()

    lines = ["The first prompt, as the model sees it:", "", trial.prompt, ""]
    if trial.checked_tasks:
        lines += [f"All {trial.checked_tasks} tasks pass their environment's check.", ""]
    if trial.earnings:
        lines += [*_earnings_report(config, trial.earnings), ""]
    lines += [*_time_estimate(config, trial), _memory_estimate(trial, memory.peak)]
    if config.servers and config.servers.url:
        lines.append("These are for the local engine, since a trial would replace the weights on your servers.")
    if config.rollout.partial or config.rollout.staleness:
        lines.append("The trial's one step waits for all of its episodes, so the run's steps may be much faster.")
    return "\n".join([*lines, "The run can start. Nothing was written."])


def _confined(config: Config, folder: Path) -> Config:
    """The settings of a run that changes nothing outside the folder."""
    if config.servers and config.servers.url:
        default_servers: dict[str, Any] = {config.engine: type(config.servers)()}
        config = dataclasses.replace(config, engine="local", **default_servers)
    checkpoint = dataclasses.replace(config.checkpoint, every=0)
    return dataclasses.replace(config, out=str(folder), resume=False, dry_run=False, track=[], checkpoint=checkpoint)


def _cache_bytes_per_token(inference: Inference) -> int:
    """Keys and values in every layer."""
    model = inference.policy.config
    heads = getattr(model, "num_attention_heads", 1)
    head_size = getattr(model, "head_dim", None) or model.hidden_size // heads
    key_heads = getattr(model, "num_key_value_heads", None) or heads
    return 2 * model.num_hidden_layers * key_heads * head_size * inference.policy.dtype.itemsize


def _earnings_report(config: Config, earnings: Mapping[str, Earnings]) -> list[str]:
    rows = []
    verdicts = []
    for name, earned in earnings.items():
        reward = format_number(mean_reward(earned.episodes), "+.2f")
        success = format_number(success_metrics(earned.episodes).get("success"), ".2f")
        rows.append([name, reward, success, f"{len(earned.paid)} of {len(earned.episodes)}"])
        if earned.paid:
            verdicts.append(f'The reward pays "{name}", as on task {earned.paid[0].id}.')
        if earned.failures:
            verdicts.append(f'"{name}" was dropped on {len(earned.failures)} tasks: {earned.failures[0]}')
    if not any(earned.paid for earned in earnings.values()):
        verdicts.append("The reward pays none of them.")

    if config.tool.try_all:
        tools = '"call every tool" really ran your tools, with made-up arguments.'
    elif len(earnings) < len(POLICIES):
        tools = '"call every tool" was left out, since your agent would really run them. See --tool.try_all.'
    else:
        tools = '"call every tool" got stand-ins for their results. To really run your tools, add --tool.try_all true.'
    return [
        "What policies earn that ignore the task. Paid means a success, or more reward than saying nothing gets:",
        "",
        format_table(["policy", "reward", "success", "tasks paid"], rows),
        "",
        *verdicts,
        "Your environment and rewards really ran, and so did the tools that the model called.",
        tools,
    ]


def _time_estimate(config: Config, trial: _Trial) -> list[str]:
    parts = [("Starting and saving", 1, trial.other_seconds)]  # a name, how often it happens, and the seconds for one
    if trial.seconds("warm_start"):
        parts.append(("Warm start", trial.warm_steps, fmean(trial.seconds("warm_start"))))
    if trial.seconds("train"):
        parts.append(("Training", config.steps, trial.seconds("train")[0] * trial.scales["train"]))
    if trial.seconds("eval"):
        evaluations = 1 + math.ceil(config.steps / config.eval.every)
        parts.append(("Evaluation", evaluations, min(trial.seconds("eval")) * trial.scales["eval"]))

    lines = [f"Estimated time: {format_duration(sum(count * seconds for _, count, seconds in parts))}"]
    for name, count, seconds in parts:
        lines.append(f"  {name}: {count} × {format_duration(seconds)}")
    return lines


def _memory_estimate(trial: _Trial, peak_bytes: int) -> str:
    """An update's memory is set by its micro-batches. What grows with the batch is the local engine's cache."""
    further_tokens = 0.0
    for phase, episodes in trial.episodes.items():
        tokens = count_distinct_tokens([branch.ids for episode in episodes for branch in episode.branches])
        further_tokens = max(further_tokens, tokens * (trial.scales[phase] - 1))
    further_bytes = further_tokens * trial.cache_bytes_per_token

    if trial.device != "cuda":
        return f"Estimated memory: {(peak_bytes + further_bytes) / GB:.1f} GB"
    import torch

    on_device = torch.cuda.max_memory_reserved() + further_bytes
    return f"Estimated memory: {peak_bytes / GB:.1f} GB, and {on_device / GB:.1f} GB on the GPU without any servers"
