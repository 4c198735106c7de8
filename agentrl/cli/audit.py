"""agentrl audit: checks a chat template, or a server that holds a trained model."""

import argparse
import asyncio
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from agentrl.chat.dialect import UnfitTemplate
from agentrl.chat.loading import check_model_path, load_tokenizer
from agentrl.chat.template import Chat
from agentrl.config.config import Config
from agentrl.config.llms import is_base_url
from agentrl.config.parsing import parse_config
from agentrl.episode import Episode
from agentrl.errors import InputError, RunError
from agentrl.model.distributed import interrupts
from agentrl.runs.lineage import find_training
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.monitor.transcript import render_tokens
from agentrl.runs.records import read_start_time
from agentrl.training.evaluation.audit import audit, load_chat
from agentrl.training.evaluation.audit_scripts import spell_stop_tokens
from agentrl.training.evaluation.audit_server import ServerFindings, audit_server, find_model
from agentrl.training.setup.sampling import open_inference
from agentrl.training.setup.tasks import load_split

log = logging.getLogger(__name__)

DEFAULT_TASKS = 8


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentrl audit",
        description="Check that training with a chat template would be right, with only the tokenizer. With --url, "
        "check that a server gives the prompts and the calls of training.",
        epilog="With --url, the settings of agentrl train work too, such as --api.key_env, --tools and --eval.limit.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", required=True, help="a hub name or a folder")
    parser.add_argument("--template", metavar="FILE.jinja", help="to use in place of the model's")
    parser.add_argument("--url", help="of an OpenAI-compatible server that holds this model")
    parser.add_argument("--name", help="of the model at that server, if it has several")
    tasks = parser.add_mutually_exclusive_group()
    tasks.add_argument(
        "--run", type=Path, help="whose held-out episodes are sent. Default: the model's, if it is near."
    )
    tasks.add_argument("--data", help="tasks to play here with the model and the real tools, and to send instead")
    return parser


def run(flags: Sequence[str]) -> None:
    """Prints what was compared, then the notes and faults. A fault exits 1."""
    parser = _parser()
    args, setting_flags = parser.parse_known_args(flags)
    if args.url:
        _audit_server(args, setting_flags)
    elif args.name or args.run or args.data:
        parser.error("--name, --run and --data are for the audit of a server. Add --url.")
    else:
        _audit_template(parser.parse_args(flags))


def _audit_server(args: argparse.Namespace, setting_flags: Sequence[str]) -> None:
    if not is_base_url(args.url):
        raise InputError("--url must look like http://HOST:PORT/v1. For a key, pass --api.key_env VARIABLE.")
    if Path(args.model).is_file():
        raise InputError(f"model: {args.model} is a file. Pass the folder of its export, or the run's own, RUN/model.")
    check_model_path(args.model)
    keywords = {"model": args.model, "template": args.template, "api": {"url": args.url}, "mix": []}
    config = parse_config(setting_flags, "agentrl audit", keywords=keywords)
    findings = interrupts.run(_compare_with_server(config, args))
    _print_server_findings(findings)
    if findings.faults:
        raise RunError(
            f"the server differs from training. Faults: {len(findings.faults)}, of which the first is shown."
        )
    if not findings.turns:
        raise RunError("nothing was compared, since the model's first reply was cut off or malformed in every task")


async def _compare_with_server(config: Config, args: argparse.Namespace) -> ServerFindings:
    name = args.name or await find_model(config.api, [args.model, Path(args.model).resolve().name])
    count = config.eval.limit or DEFAULT_TASKS
    trained = None if args.data else find_training(Path(args.model), args.run)
    episodes = trained.held_out_episodes() if trained else []
    if trained and episodes:
        log.info("Sending held-out episodes of %s, from step %d.", trained.run, trained.step)
        tokenizer = load_tokenizer(config.model, config.trust_remote_code)
        chat = Chat(tokenizer, config.template, now=read_start_time(trained.run))
        episodes = sorted(episodes, key=lambda episode: not episode.calls)[:count]
    elif args.run:
        raise InputError(
            f"{args.run} has no held-out episodes of these weights. Pass tasks as --data, with their tools."
        )
    else:
        if not args.data:
            log.warning("Found no held-out episodes of this model's run. For your own tasks, pass --run or --data.")
        chat, episodes = await _play_here(config, args.data or config.eval.data, count)
    return await audit_server(chat, episodes, config.api, name)


async def _play_here(config: Config, data: str, count: int) -> tuple[Chat, list[Episode]]:
    config = dataclasses.replace(config, engine="local", data=data)
    tasks = load_split(config, config.sources()[""], data, "data")[:count]
    async with open_inference(config, tasks) as inference:
        groups = await inference.runner.sample(inference.engine, tasks, 1, f"eval/{config.seed}", greedy=True)
    return inference.runner.chat, [episode for group in groups for episode in group]


def _print_server_findings(findings: ServerFindings) -> None:
    console = Console(soft_wrap=True, highlight=False)

    def show(label: str, style: str, text: str) -> None:
        console.print(Text.assemble((label.ljust(9), style), printable(text)))

    of_all = f"of {findings.turns} turns"
    compared = f"the same in {findings.same_prompts} {of_all}, compared {findings.compared}"
    show("model", "bold", findings.model)
    show("prompts", "bold", compared if findings.compared else "not compared")
    show("calls", "bold", f"the same in {findings.same_calls} {of_all}")
    for note in findings.notes:
        show("note", "yellow", note)
    for fault in findings.faults[:1]:
        show("fault", "bold red", f"In {fault.place}, {fault.what}.")
        if fault.training:
            show("training", "", fault.training)
            show("server", "", fault.server)
    if findings.turns and not findings.faults:
        show("ok", "green", "The server gives the calls of training, and no prompt was found to be wrong.")


def _audit_template(args: argparse.Namespace) -> None:
    """Prints the scripted conversations with their loss masks first."""
    try:
        chat, loading_notes = load_chat(args.model, args.template)
    except UnfitTemplate as error:  # here that is the audit's finding, and not bad input
        raise RunError(str(error)) from None
    findings = asyncio.run(audit(chat))

    console = Console(soft_wrap=True, highlight=False)
    console.print("Tokens in ⟦brackets⟧ are sampled and trained. The others have mask 0.")
    for name, episode in findings.episodes.items():
        heading = Text(f"\n── {name} ──", style="bold")
        console.print(heading, render_tokens(episode, chat.codec.decode), sep="\n")

    summary = f"\nCall syntax: {chat.dialect.name}. Stop tokens: {spell_stop_tokens(chat)}"
    console.print(Text(printable(summary)))
    for note in loading_notes + findings.notes:
        console.print(Text.assemble(("note   ", "yellow"), printable(note)))
    for fault in findings.faults:
        console.print(Text.assemble(("fault  ", "bold red"), printable(fault)))

    if findings.faults:
        raise RunError("training with this template would be wrong")
    console.print(Text.assemble(("ok     ", "green"), "Calls survive, and turn boundaries match the template."))
