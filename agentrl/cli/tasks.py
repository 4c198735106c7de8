"""agentrl tasks: has a model write tasks for tools."""

import logging
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from agentrl.config.config import Config
from agentrl.config.parsing import parse_settings
from agentrl.config.settings import RolloutSettings, ToolSettings
from agentrl.errors import InputError, Interrupted, RunError
from agentrl.model.distributed import interrupts
from agentrl.runs.monitor.safe_text import printable
from agentrl.task_writer.access import Access, announcement, decide_access
from agentrl.task_writer.files import TaskFiles
from agentrl.task_writer.run import TaskWriting
from agentrl.task_writer.settings import TasksConfig
from agentrl.task_writer.writer import Writer
from agentrl.tools.mcp_servers import instructions_for
from agentrl.training.setup.environments import open_env_specs
from agentrl.training.setup.llms import load_llm

log = logging.getLogger(__name__)

MAX_RESULT_CHARS = 200


def run(flags: Sequence[str]) -> None:
    """Writes the tasks, and prints the command that trains on them."""
    config = parse_settings(TasksConfig, flags, "agentrl tasks")
    if not config.tools:
        raise InputError("tools needs a value: pass the tools to write tasks for as --tools")
    files = TaskFiles(Path(config.out).expanduser(), config.held_out, config.resume)
    if len(files) < config.count:
        try:
            _write(config, files)
        except (RunError, Interrupted):
            if len(files):
                log.info("Tasks that are kept in %s: %d. To go on, add --resume.", files.train, len(files))
            raise
    print(printable(_summary(config, files)))


def _write(config: TasksConfig, files: TaskFiles) -> None:
    training = Config(
        tools=config.tools,
        tool=ToolSettings(builtin=False, **vars(config.tool)),
        rollout=RolloutSettings(concurrency=config.writer.concurrency),
        api=config.writer,  # so that its key reaches no tool
    )
    with open_env_specs(training) as env_specs:
        spec = env_specs[""]
        accesses = decide_access(spec.make_env().tools, config)
        called = _announce(accesses)
        llm = load_llm("writer", config.writer, config.writer.model, training.compute)
        notes = [*instructions_for(access.tool for access in called), *filter(None, [config.about])]
        writing = TaskWriting(config, spec, called, Writer(llm, config.writer, notes), files)
        interrupts.run(writing.run())
        _report(writing, called, files, config.count)


def _announce(accesses: Sequence[Access]) -> list[Access]:
    """Those that are called. In a terminal, the user confirms what rests on a guess."""
    log.info("%s", announcement(accesses))
    called = [access for access in accesses if access.is_called]
    if not called:
        raise InputError("no tool may be called, so no task can be tried")
    if not all(access.is_sure for access in called) and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InputError("no tool was called. Leave one out with --skip NAME.")
    return called


def _report(writing: TaskWriting, called: Sequence[Access], files: TaskFiles, count: int) -> None:
    for reason, number in writing.dropped.most_common():
        log.info("Dropped %d: %s.", number, reason)
    used = {call.name for task in files.all() for call in task.calls or ()}
    for name in (access.tool.name for access in called if access.tool.name not in used):
        failure = " ".join(writing.failures.get(name, "").split())[:MAX_RESULT_CHARS]
        reason = f" Name values that it takes with --about. One of its calls gave: {failure}" if failure else ""
        log.warning("No task uses %s.%s", name, reason)

    advice = "Name values that exist with --about, give functions their --state, or take a stronger --writer.model."
    if not len(files):
        raise RunError(f"no task passed its checks. {advice}")
    if len(files) < count:
        log.warning("Only %d of %d tasks were found. %s", len(files), count, advice)


def _summary(config: TasksConfig, files: TaskFiles) -> str:
    lengths = Counter(len(task.calls or ()) for task in files.all())
    by_length = ", ".join(f"{number} with {length}" for length, number in sorted(lengths.items()))
    lines = [f"Tasks in {path}: {len(tasks)}" for path, tasks in files.tasks.items() if tasks]

    command = ["agentrl", "train", *(word for tools in config.tools for word in ("--tools", tools))]
    command += ["--tool.builtin", "false", *(["--tool.mcp_shared", "true"] if config.tool.mcp_shared else [])]
    command += ["--data", str(files.train)]
    if files.tasks[files.held_out]:
        command += ["--eval.data", str(files.held_out)]
    lines += [f"By number of calls: {by_length}", "A model wrote them, so read a few. Then train:"]
    return "\n".join([*lines, f"  {shlex.join(command)}"])
