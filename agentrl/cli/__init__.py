"""The command line. Exit status: 0 done, 1 the run failed, 2 bad input."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from agentrl.errors import InputError, RunError
from agentrl.system.packages import package_version

EXIT_DONE = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2

# Each is a module of this folder, with a function run(flags).
COMMANDS = {
    "train": "train a model on an environment",
    "doctor": "say what this machine lacks for a run",
    "eval": "measure the accuracy of a model or of saved predictions",
    "replay": "show, check or sample again a run's episodes, or write its report",
    "watch": "serve the report of runs, live",
    "compare": "compare the settings and results of runs",
    "export": "turn a run into a merged model, a GGUF file, SFT rows or DPO pairs",
    "serve": "serve a model to OpenAI, Anthropic, Tinker and MinT clients",
    "chat": "talk to a model in the terminal",
    "audit": "check a chat template, or a server that holds a trained model",
    "data": "print a file's rows in the native format",
    "tasks": "have a model write tasks for your tools",
    "tools": "list the tools, or call one",
}


def _parser() -> argparse.ArgumentParser:
    command_lines = [f"  {name:<9}{purpose}" for name, purpose in COMMANDS.items()]
    parser = argparse.ArgumentParser(
        prog="agentrl",
        description="Teach language models to use tools by reinforcement learning.",
        epilog="commands:\n" + "\n".join(command_lines),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=package_version("agentrl"))
    parser.add_argument("command", choices=COMMANDS, help="see agentrl COMMAND --help")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` names, and returns the exit status."""
    is_own_process = argv is None
    if argv is None:
        argv = sys.argv[1:]
    command = _parser().parse_args(argv[:1]).command

    # Imported late, so that --help and --version answer at once.
    from agentrl.cli.process import prepare_process, restart_without_thread_cache

    if is_own_process and command in ("train", "serve"):  # those with backward passes
        restart_without_thread_cache()

    from agentrl.model.distributed import interrupts
    from agentrl.runs.monitor.log_handler import StderrLog
    from agentrl.runs.monitor.safe_text import printable

    prepare_process()
    logger = logging.getLogger("agentrl")
    logger.handlers = [StderrLog()]
    logger.setLevel(logging.INFO)

    try:
        module = importlib.import_module(f"agentrl.cli.{command}")
        module.run(argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as head, has seen enough. Python flushes stdout again as it exits, which must not fail.
        devnull = os.open(os.devnull, os.O_WRONLY)
        os.dup2(devnull, sys.stdout.fileno())
    except (InputError, RunError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED
    finally:
        interrupts.ending()
    return EXIT_DONE
