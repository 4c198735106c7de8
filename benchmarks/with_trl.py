"""TRL's GRPOTrainer on a workload, with agentrl's template, tools and reward terms."""

import contextlib
import copy
import json
import math
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import help_desk
import jsonschema
import peft
import transformers
import trl
import trl.chat_template_utils
import trl.trainer.grpo_trainer
from workload import SETTINGS, first_tasks, print_result, settings_of

import datasets
from agentrl.chat.syntaxes import call_from_json
from agentrl.config.config import Config
from agentrl.config.parsing import parse_config
from agentrl.config.settings import RolloutSettings
from agentrl.episode import Episode, Json, Message, Reply, StopReason, Task
from agentrl.model.loading import DTYPES
from agentrl.rollout.rewards.terms import TERMS
from agentrl.system.files.modules import load_module
from agentrl.system.files.reading import builtin_folder
from agentrl.training.setup.environments import open_env_tools

MOST_STEPS = 10_000  # of a run that the clock ends


@dataclass(frozen=True)
class Workload:
    """What TRL needs of an environment."""

    config: Config
    schemas: Sequence[Json]
    handlers: Mapping[str, Callable[..., Any]]
    terms: Sequence[Callable[[Episode], float | None]]
    succeeded: Callable[[Episode], bool | None] = lambda episode: None

    @classmethod
    def named(cls, name: str, config: Config) -> "Workload":
        with open_env_tools(config) as tools:
            schemas = [tool.schema() for tool in tools]
            names = [tool.name for tool in tools]
        if name == "agent":
            return cls(config, schemas, {name: getattr(help_desk, name) for name in names}, [help_desk.progress])
        handlers = {name: getattr(load_module(builtin_folder("tools") / f"{name}.py"), name) for name in names}
        env = load_module(builtin_folder("envs") / "tools.py").ToolsEnvironment()
        return cls(
            config, schemas, handlers, [TERMS[term] for term in config.reward.terms or env.rewards], env.succeeded
        )

    def reward(self, episode: Episode) -> float:
        """The clipped sum of the terms. One that does not apply gives None."""
        episode = replace(episode, success=self.succeeded(episode))
        total = sum(term(episode) or 0.0 for term in self.terms)
        clip = self.config.reward.clip or math.inf
        return max(-clip, min(clip, total))


class StepTimer(transformers.TrainerCallback):
    """Collects the figures of each step, which runs from the start of sampling to the end of the update."""

    def __init__(self) -> None:
        self.steps: list[Json] = []
        self._start = 0.0

    def start_sampling(self) -> None:
        self._start = time.perf_counter()

    def end_sampling(self, figures: Json) -> None:
        seconds = time.perf_counter() - self._start
        self.steps.append({"seconds": seconds, "seconds_sampling": seconds, **figures})

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps[-1]["seconds"] = time.perf_counter() - self._start


class TimedGRPOTrainer(trl.GRPOTrainer):
    """Tells a StepTimer when sampling starts and ends, and how much work it was."""

    def __init__(self, *args: Any, timer: StepTimer, callbacks: Sequence[Any], **kwargs: Any) -> None:
        super().__init__(*args, callbacks=[timer, *callbacks], **kwargs)
        self._step_timer = timer

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        self._step_timer.start_sampling()
        batch = super()._generate_and_score_completions(inputs)

        sampled_mask = batch["completion_mask"] * batch.get("tool_mask", 1)  # without padding and tool results
        metrics = self._metrics["train"]
        figures = {
            "tokens_sampled": sampled_mask.sum().item(),
            "reward": metrics["reward"][-1],
            "calls": metrics["tools/call_frequency"][-1] * len(inputs),
            "prompt_tokens": batch["prompt_mask"].sum().item(),
        }
        self._step_timer.end_sampling(figures)
        return batch


class TimeLimit(transformers.TrainerCallback):
    """Saves the adapter as each of the `marks` is passed, in seconds of training, and stops at the last."""

    def __init__(self, timer: StepTimer, marks: Sequence[float], out: Path) -> None:
        self.saved: list[Json] = []
        self._timer = timer
        self._marks = marks
        self._out = out

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        seconds = sum(step["seconds"] for step in self._timer.steps)
        if seconds >= self._marks[0]:
            adapter = self._out / f"{state.global_step:06d}"
            kwargs["model"].save_pretrained(adapter)
            self.saved.append({"step": state.global_step, "minutes": seconds / 60, "model": str(adapter)})
            self._marks = [mark for mark in self._marks if mark > seconds]
            control.should_training_stop = not self._marks


def tool_tasks(
    workload_name: str,
    model: str,
    batch: int,
    group: int,
    steps: int,
    micro_batch: int,
    continuous_batching: bool,
    precision: str,
) -> None:
    """Times RL steps of `batch` tasks each, with the objective of agentrl's side."""
    workload = Workload.named(workload_name, settings_of(workload_name))
    options = _execution(batch * group, micro_batch, continuous_batching, precision) | {
        "loss_type": "cispo",
        "epsilon_high": SETTINGS.loss.ratio_max,
        "beta": 0.0,
        "num_generations": group,
        "max_steps": steps,
        "learning_rate": workload.config.optim.lr,
        "adam_beta2": SETTINGS.optim.beta2,
    }
    timer = StepTimer()
    _train(workload, model, first_tasks(batch * steps, workload.config), options, timer)
    print_result(timer.steps)


def against_the_clock(flags: Sequence[str], rate: float, marks: Sequence[float], out: str, precision: str) -> None:
    """Trains on the demo's tasks, in agentrl's order, with TRL's default objective and batch. Prints what it saved."""
    config = parse_config(flags)
    episodes = trl.GRPOConfig.per_device_train_batch_size
    # The fastest in the trials of run.py.
    options = _execution(episodes, micro_batch=1, continuous_batching=True, precision=precision)
    options |= {"learning_rate": rate, "max_steps": MOST_STEPS, "seed": config.seed}
    timer = StepTimer()
    limit = TimeLimit(timer, marks, Path(out))
    _train(Workload.named("tools", config), config.model, first_tasks(MOST_STEPS, config), options, timer, limit)
    print(json.dumps({"saved": limit.saved, "steps": timer.steps}))


def _train(
    workload: Workload, model: str, tasks: Sequence[Task], options: Json, timer: StepTimer, *callbacks: Any
) -> None:
    rows = [{"prompt": list(task.messages), "index": index} for index, task in enumerate(tasks)]
    tokenizer = _load_tokenizer(model, workload.schemas)

    def reward(
        completions: list[list[Message]], completion_ids: list[list[int]], index: list[int], **unused: Any
    ) -> list[float]:
        """TRL passes each column of the rows by its name, so `index` says which task a completion is for."""
        rewards = []
        for task_index, completion, ids in zip(index, completions, completion_ids, strict=True):
            finished = ids[-1] == tokenizer.eos_token_id
            rewards.append(workload.reward(_to_episode(tasks[task_index], completion, finished, workload.schemas)))
        return rewards

    with tempfile.TemporaryDirectory() as scratch:
        lora = peft.LoraConfig(r=SETTINGS.lora.rank, lora_alpha=SETTINGS.lora.alpha, target_modules="all-linear")
        trainer = TimedGRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(
                model, dtype=DTYPES["bf16" if options["bf16"] else "fp32"]
            ),
            reward,
            _grpo_config(scratch, workload.config.rollout, options),
            datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=lora,
            tools=[_make_tool(schema["function"], workload.handlers) for schema in workload.schemas],
            timer=timer,
            callbacks=callbacks,
        )
        with mock.patch.object(trl.trainer.grpo_trainer, "parse_response", _parse_response):
            trainer.train()


def _parse_response(*arguments: Any, **options: Any) -> Message:
    """Granite often writes a call's arguments as a JSON string. agentrl accepts that, so TRL must too."""
    message = trl.chat_template_utils.parse_response(*arguments, **options)
    for call in message.get("tool_calls") or ():
        with contextlib.suppress(KeyError, TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def _load_tokenizer(model: str, schemas: Sequence[Json]) -> Any:
    """Its template shows agentrl's schemas in place of TRL's, so that both have the same prompts."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    replace_tools = "{%- set tools = " + json.dumps(schemas) + " if tools else none -%}"
    tokenizer.chat_template = replace_tools + tokenizer.chat_template
    # TRL has none for Granite, whose calls are written as Qwen's are.
    template = copy.deepcopy(trl.chat_template_utils.qwen3_template)
    template["start_anchor"] = "<|start_of_role|>assistant<|end_of_role|>"
    template["fields"]["content"]["close_pattern"] = re.escape(tokenizer.eos_token) + r"\s*"
    tokenizer.response_template = template
    return tokenizer


def _execution(episodes: int, micro_batch: int, continuous_batching: bool, precision: str) -> Json:
    """How TRL computes a step of so many episodes. This changes its speed, and not what it learns."""
    batching_config = {"num_blocks": 128, "max_batch_tokens": 512} if continuous_batching else None
    return {
        "use_cpu": True,
        "bf16": precision == "bf16",
        "activation_checkpointing": False,  # its default costs a further forward pass
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": episodes // micro_batch,
        "use_transformers_continuous_batching": continuous_batching,
        "transformers_continuous_batching_config": batching_config,
    }


def _grpo_config(out: str, limits: RolloutSettings, options: Json) -> Any:
    """agentrl's limits, in TRL's words."""
    return trl.GRPOConfig(
        out,
        temperature=limits.temperature,
        max_completion_length=limits.max_tokens,
        generation_kwargs={"max_new_tokens": limits.max_new_tokens},  # limits each reply, as ours does
        max_tool_calling_iterations=limits.turns - 1,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_strategy="no",
        **options,
    )


def _make_tool(schema: Json, handlers: Mapping[str, Callable[..., Any]]) -> Callable[..., str]:
    """A tool as a function that TRL can call. As in agentrl, an error becomes its result."""
    name = schema["name"]
    handler = handlers[name]

    def stub() -> None:
        """TRL reads a tool's schema from its function. The template is given ours instead."""

    def run(**arguments: Any) -> str:
        try:
            jsonschema.validate(arguments, schema["parameters"])
            return json.dumps(handler(**arguments), ensure_ascii=False)
        except Exception as error:
            message = getattr(error, "message", str(error))  # jsonschema's has a short form
            return json.dumps({"error": message}, ensure_ascii=False)

    # TRL sees the tool's name, with the stub's docstring and empty signature.
    run.__name__ = name
    run.__doc__ = stub.__doc__
    run.__annotations__ = {}
    run.__wrapped__ = stub  # type: ignore[attr-defined]
    return run


def _to_episode(task: Task, completion: Sequence[Message], finished: bool, schemas: Sequence[Json]) -> Episode:
    """TRL's messages as an episode without tokens, which is all that the reward terms read."""
    replies = []
    for message in completion:
        if message["role"] == "assistant":
            calls = tuple(call_from_json(call.get("function")) for call in message.get("tool_calls") or ())
            replies.append(Reply(message.get("content") or "", calls))

    messages = []
    for message in (*task.messages, *completion):
        messages.append(message | {"content": message.get("content") or ""})

    stop = StopReason.DONE if finished and not replies[-1].calls else StopReason.LENGTH
    return Episode(task, tuple(messages), (), stop, replies=tuple(replies), tools=tuple(schemas))
