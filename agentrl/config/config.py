"""`Config`, which holds all settings of a run, and the checks of their values."""

import dataclasses
import typing
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from agentrl.config import settings
from agentrl.config.applications import applications, default_app_settings
from agentrl.config.llms import ApiSettings, JudgeSettings, ServedModelSettings, UserSettings, check_llm_settings
from agentrl.config.settings import REPEATABLE, SWITCH, ValueRange, bounded
from agentrl.config.teacher import TeacherSettings, check_teacher_settings
from agentrl.errors import InputError
from agentrl.system.files.given import Given, find_given, is_given
from agentrl.system.files.modules import names_function

APPS_FIELD = "apps"  # holds the applications' sections, which flags and recipes name like any other section

SERVER_ENGINES = ("sglang", "vllm")  # each has a section of settings by its name
VLLM_MIN_TEMPERATURE = 0.01


@dataclass(frozen=True)
class Config:
    """The settings of a run. Each has a flag, and a key of the same name in a YAML recipe."""

    env: str = "tools"
    """The environment, which runs the episodes and rewards them: a built-in one's name, FILE.py, FILE.py:Class,
    MODULE:Class, or the name of an installed entry point in the group agentrl.envs."""
    env_args: dict = field(default_factory=dict)  # without a type of values, which the parser would convert to
    """The environment's own settings: the keywords of its constructor, checked against their annotations."""
    engine: Literal["local", "sglang", "vllm"] = "local"
    """The inference engine that samples the model's replies: local, inside this process, or SGLang or vLLM servers."""
    model: str = "ibm-granite/granite-4.0-350m"
    """The model to train: a Hugging Face name or a local folder. NAME@REVISION pins a commit, tag or branch."""
    trust_remote_code: bool = field(default=False, metadata=SWITCH)
    """Allow the Python code in the model's repository to run. A model of MiniMind's own class needs it."""
    data: str = "train"
    """The training tasks: a file, or the name of one of the environment's own splits."""
    max_tasks: int = bounded(100_000, least=1)
    """Maximum number of tasks that are taken from one split of an environment's load_tasks, which may never end."""
    tools: list[str] = field(default_factory=list, metadata=REPEATABLE)
    """Tools to offer the model: a Python file, a schema file, a folder of those, an installed entry point, an MCP
    server, or the word python for a sandboxed interpreter."""
    mix: list[settings.Source] = field(default_factory=list)
    """Train on several environments at once, in place of env, env_args, data and eval.data."""
    template: str | None = None
    """A Jinja chat template to use in place of the model's own: a file, or chatml for the built-in one."""
    out: str | None = None
    """A new folder for the run's metrics, episodes, checkpoints and trained model. If unset, runs/DATE-TIME."""
    resume: bool = field(default=False, metadata=SWITCH)
    """Continue the run in --out from its last checkpoint, with its stored settings. If there is no run, start it."""
    dry_run: bool = field(default=False, metadata=SWITCH)
    """Check the run, show a prompt, try the reward on fixed policies, and estimate time and memory from a short
    trial. Nothing is written."""
    debug: bool = field(default=False, metadata=SWITCH)
    """Print all episodes of one group at the first step, and then at every fifth."""
    show_sample: bool = False
    """Print one episode with its reward terms at every step and every evaluation."""
    track: list[Literal["swanlab", "wandb", "tensorboard"]] = field(default_factory=list, metadata=REPEATABLE)
    """Also log the metrics to this experiment tracker."""
    seed: int = bounded(0, least=0, most=2**32 - 1)
    """Random seed of the LoRA initialization, the order of the tasks and the local engine's sampling."""
    steps: int = bounded(24, least=0)
    """Number of training steps after the warm start. Each step trains on one batch of tasks."""
    batch: int = bounded(16, least=1)
    """Number of tasks (prompts) in each step, over all ranks together."""
    group: int = bounded(2, least=1)
    """Rollouts of each task in a step (the group size). One without a success grows: see curriculum. For any other
    advantage than best, the default is 8."""

    columns: settings.ColumnSettings = field(default_factory=settings.ColumnSettings)
    logs: settings.LogSettings = field(default_factory=settings.LogSettings)
    agent: settings.AgentSettings = field(default_factory=settings.AgentSettings)
    rollout: settings.RolloutSettings = field(default_factory=settings.RolloutSettings)
    curriculum: settings.CurriculumSettings = field(default_factory=settings.CurriculumSettings)
    tool: settings.ToolSettings = field(default_factory=settings.ToolSettings)
    sandbox: settings.SandboxSettings = field(default_factory=settings.SandboxSettings)
    apps: dict[str, Any] = field(default_factory=default_app_settings)
    reward: settings.RewardSettings = field(default_factory=settings.RewardSettings)
    judge: JudgeSettings = field(default_factory=JudgeSettings)
    user: UserSettings = field(default_factory=UserSettings)
    api: ApiSettings = field(default_factory=ApiSettings)
    loss: settings.LossSettings = field(default_factory=settings.LossSettings)
    critic: settings.CriticSettings = field(default_factory=settings.CriticSettings)
    teacher: TeacherSettings = field(default_factory=TeacherSettings)
    optim: settings.OptimSettings = field(default_factory=settings.OptimSettings)
    lora: settings.LoraSettings = field(default_factory=settings.LoraSettings)
    compute: settings.ComputeSettings = field(default_factory=settings.ComputeSettings)
    parallel: settings.ParallelSettings = field(default_factory=settings.ParallelSettings)
    warm_start: settings.WarmStartSettings = field(default_factory=settings.WarmStartSettings)
    eval: settings.EvalSettings = field(default_factory=settings.EvalSettings)
    checkpoint: settings.CheckpointSettings = field(default_factory=settings.CheckpointSettings)
    tracking: settings.TrackingSettings = field(default_factory=settings.TrackingSettings)
    local: settings.LocalSettings = field(default_factory=settings.LocalSettings)
    sglang: settings.ServerSettings = field(default_factory=settings.ServerSettings)
    vllm: settings.ServerSettings = field(default_factory=settings.ServerSettings)

    def __post_init__(self) -> None:
        check_values(self)
        _check_mix(self)
        _check_agent(self)
        _check_launcher(self.parallel)
        _check_loss(self.loss, self.curriculum)
        check_llm_settings(self.api, self.judge, self.user)
        check_teacher_settings(self.teacher, self.loss, self.curriculum)
        for name, application in applications().items():
            if application.check_settings:
                application.check_settings(self.apps[name], self)
        if "parameters" in self.compute.offload and self.parallel.mode != "fsdp":
            raise InputError("compute.offload: parameters needs --parallel.mode fsdp")
        if self.eval.patience and not self.eval.every:
            raise InputError("eval.patience counts evaluations, so it needs an eval.every above 0")
        if self.optim.target_kl is None and self._has_automatic_rate:
            raise InputError("a learning rate of auto needs an optim.target_kl, such as 1")
        _check_sampling(self)
        _check_servers(self)
        _check_lora(self)

    @property
    def servers(self) -> settings.ServerSettings | None:
        """The settings of the servers that the run samples through, or None with the local engine."""
        return None if self.engine == "local" else getattr(self, self.engine)

    @property
    def advantage(self) -> str:
        """The advantage estimator: that of `loss.advantage`, or else the one that the other settings call for."""
        loss = self.loss
        if loss.advantage:
            return loss.advantage
        if loss.has_critic:
            return "gae"
        needs_comparison = (
            self.teacher.model
            or self.needs_whole_groups
            or (loss.scale, loss.credit) != (settings.LossSettings.scale, settings.LossSettings.credit)
            or self.curriculum.refill
            or self.curriculum.drop_equal
        )
        return "best" if loss.name == "cispo" and not needs_comparison else "group"

    @property
    def max_group(self) -> int:
        """The most rollouts of one task in a step, apart from those with a hint or of a search."""
        return self.curriculum.max_group or self.group * (settings.GROUP_GROWTH if self._seeks_success else 1)

    @property
    def search(self) -> int:
        """The rollouts of one search."""
        return self.curriculum.search if self._seeks_success else 0

    @property
    def _has_automatic_rate(self) -> bool:
        return self.optim.lr == settings.AUTO or (self.warm_start.lr == settings.AUTO and self.warm_start.num_steps > 0)

    @property
    def _seeks_success(self) -> bool:
        return self.advantage == "best" and not self.needs_whole_groups

    @property
    def needs_whole_groups(self) -> bool:
        """Whether a group must be scored at once, since a judge ranks it. It then can't grow, or get any aid."""
        return self.judge.mode == "rank"

    def as_recipe(self) -> dict[str, Any]:
        """Every setting, nested as in a YAML recipe."""
        recipe = {}
        for name, value in dataclasses.asdict(self).items():
            if name == APPS_FIELD:
                recipe.update(value)
            else:
                recipe[name] = value
        return recipe

    def connection(self, model: ServedModelSettings) -> ApiSettings:
        """How the judge, the simulated user or the teacher is reached."""
        return dataclasses.replace(self.api, url=model.url, key_env=model.key_env, concurrency=model.concurrency)

    def objects(self) -> list[Given]:
        """The objects that Python has handed in."""
        return find_given([[setting.value for setting in all_settings(self)], [vars(source) for source in self.mix]])

    def held_out_share(self, source: settings.Source) -> float:
        """The fraction of a source's training data that is held out for evaluation."""
        has_custom_data = source.data != "train"
        has_custom_eval_data = source.eval != "heldout"
        if self.eval.every and has_custom_data and not has_custom_eval_data:
            return self.eval.split
        return 0.0

    def sources(self) -> dict[str, settings.Source]:
        """The run's environments, by the name that their tasks and metrics carry.

        A run without a mix has one, named "". Entries that would share a name are numbered: tools-1, tools-2.
        """
        if not self.mix:
            return {"": settings.Source(self.env, self.data, self.eval.data, env_args=self.env_args)}

        totals = Counter(_short_name(source.env) for source in self.mix)
        seen: Counter[str] = Counter()
        sources = {}
        for source in self.mix:
            name = _short_name(source.env)
            seen[name] += 1
            if totals[name] > 1:
                name = f"{name}-{seen[name]}"
            sources[name] = source
        return sources


def _short_name(env: str) -> str:
    """The class of FILE.py:Class or MODULE:Class, or else the file's name without its suffix."""
    _, colon, class_name = env.rpartition(":")
    return class_name if colon and class_name.isidentifier() else Path(env).stem


class Setting(NamedTuple):
    """One setting, with its dotted name, such as `optim.lr`."""

    name: str
    field: dataclasses.Field[Any]
    value: Any

    @property
    def bounds(self) -> ValueRange | None:
        return self.field.metadata.get("bounds")

    @property
    def is_repeatable(self) -> bool:
        return "repeatable" in self.field.metadata

    @property
    def is_switch(self) -> bool:
        return "switch" in self.field.metadata

    @property
    def is_mapping(self) -> bool:
        """Whether the user chooses its keys, as in `--reward.weights.KEY VALUE`."""
        return dict in (self.field.type, typing.get_origin(self.field.type))

    @property
    def entry_class(self) -> Any:
        """For a list of dataclasses, such as `mix`, that dataclass. Otherwise None."""
        if typing.get_origin(self.field.type) is not list:
            return None
        [item_type] = typing.get_args(self.field.type)
        return item_type if dataclasses.is_dataclass(item_type) else None


def members(config: Any) -> Iterator[Setting]:
    """The settings and the sections directly in a dataclass of settings, the applications' sections among them."""
    for spec in dataclasses.fields(config):
        value = getattr(config, spec.name)
        if spec.name == APPS_FIELD:
            for name, section in value.items():
                yield Setting(name, spec, section)
        else:
            yield Setting(spec.name, spec, value)


def all_settings(config: Any, prefix: str = "") -> Iterator[Setting]:
    """Every setting in a dataclass of settings and in its sections."""
    for member in members(config):
        if dataclasses.is_dataclass(member.value):
            yield from all_settings(member.value, f"{prefix}{member.name}.")
        else:
            yield member._replace(name=prefix + member.name)


def check_values(config: Any) -> None:
    """Raises InputError for a setting that lacks a value, or is out of its range."""
    for setting in all_settings(config):
        is_optional = type(None) in typing.get_args(setting.field.type)
        if setting.value is None and is_optional:
            continue
        if setting.value is None or setting.value == "":
            raise InputError(f"{setting.name} needs a value")

        if setting.bounds:
            setting.bounds.check(setting.name, setting.value)
        if setting.field.type == dict[str, float]:
            for key, number in setting.value.items():
                ValueRange().check(f"{setting.name}.{key}", number)


def _check_mix(config: Config) -> None:
    for index, source in enumerate(config.mix):
        ValueRange(above=0).check(f"mix[{index}].weight", source.weight)

    single_source = settings.Source(config.env, config.data, config.eval.data, env_args=config.env_args)
    default_source = settings.Source(Config.env, Config.data, settings.EvalSettings.data)
    if config.mix and single_source != default_source:
        raise InputError(
            "mix takes the place of env, data and eval.data, and of env_args. Put them in one of its entries."
        )


def _check_agent(config: Config) -> None:
    agent = config.agent
    if agent.run and agent.command:
        raise InputError("give agent.run or agent.command, not both")
    if agent.python and not agent.run:
        raise InputError("agent.python is for agent.run")
    if agent.python and is_given(agent.run):
        raise InputError("agent.python: a Python object can't reach another interpreter. Name the agent's file.")
    if agent.is_set and config.mix:
        raise InputError("an agent plays all tasks, so it takes no mix. Put the tasks in one file.")


def _check_launcher(parallel: settings.ParallelSettings) -> None:
    if parallel.launcher == "ray" and not parallel.workers:
        raise InputError("parallel.launcher: Ray needs the number of ranks, as --parallel.workers N")
    if parallel.launcher != "ray" and (parallel.workers or parallel.address):
        raise InputError("parallel.workers and parallel.address are for Ray. Add --parallel.launcher ray.")


def _check_choice_or_function(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices and not names_function(value):
        raise InputError(f"{name} must be one of {', '.join(choices)}, or FILE.py:NAME, not {value}")


def _check_loss(loss: settings.LossSettings, curriculum: settings.CurriculumSettings) -> None:
    _check_choice_or_function("loss.name", loss.name, settings.LOSSES)
    if loss.advantage:
        _check_choice_or_function("loss.advantage", loss.advantage, settings.ADVANTAGES)

    if loss.name == "dpo" and (not loss.beta or loss.entropy):
        raise InputError("DPO needs a loss.beta above 0, such as 0.1, and takes no loss.entropy")
    # A recipe for RL that only turns the search or the rows' hints off can still serve for SFT.
    asked_for = dataclasses.replace(curriculum, search=0, row_hints=False)
    if loss.offline and (loss.advantage or asked_for != settings.CurriculumSettings(search=0, row_hints=False)):
        raise InputError(f"{loss.name} has no rewards, so it takes no loss.advantage and no curriculum setting")
    if loss.kl == "reward" and not loss.has_critic:
        raise InputError("loss.kl: a KL in the reward needs a critic. Add --loss.advantage gae.")


def _check_sampling(config: Config) -> None:
    max_group = config.curriculum.max_group
    if max_group and max_group < config.group:
        raise InputError(f"curriculum.max_group must be at least group, which is {config.group}")
    if max_group and max_group > config.group and config.needs_whole_groups:
        raise InputError("curriculum.max_group scores a group in parts, so it can't go with --judge.mode rank")
    if config.curriculum.hint and config.needs_whole_groups:
        raise InputError("curriculum.hint scores a group in parts, so it can't go with --judge.mode rank")
    if config.loss.max_surprise and config.advantage != "best":
        raise InputError("loss.max_surprise is for --loss.advantage best")
    if config.rollout.partial and config.curriculum.refill:
        raise InputError("curriculum.refill waits for every group, so it can't go with rollout.partial")
    if config.rollout.partial and not config.rollout.staleness:
        raise InputError("rollout.partial leaves groups for later steps, so it needs a rollout.staleness, such as 4")


def _check_lora(config: Config) -> None:
    lora = config.lora
    if (lora.quantize or lora.experts) and not lora.rank:
        raise InputError("lora.quantize and lora.experts need a lora.rank above 0")
    if lora.quantize and config.parallel.mode == "fsdp":
        raise InputError("lora.quantize: FSDP can't shard 4-bit weights here. Use --parallel.mode ddp.")
    if lora.experts and config.servers and config.servers.weights == "adapter":
        raise InputError(
            f"lora.experts: adapters on experts reach a server merged. Use --{config.engine}.weights disk."
        )


def _check_servers(config: Config) -> None:
    for engine in SERVER_ENGINES:
        servers = getattr(config, engine)
        if servers.url and config.engine != engine:
            raise InputError(
                f"{engine}.url is set, but the engine is {config.engine}. Add --engine {engine} or --{engine}.url null."
            )
        if servers.take_turns and (servers.url or config.rollout.staleness):
            raise InputError(
                f"{engine}.take_turns is for servers that agentrl starts, and for a rollout.staleness of 0"
            )
    if config.servers and config.servers.weights == "adapter" and not config.lora.rank:
        raise InputError(f"{config.engine}.weights: there is no adapter to send at a lora.rank of 0")
    if config.engine == "vllm" and 0 < config.rollout.temperature < VLLM_MIN_TEMPERATURE:
        raise InputError(f"rollout.temperature: vLLM would raise it to {VLLM_MIN_TEMPERATURE}. Use at least that.")
