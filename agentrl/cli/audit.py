"""agentrl audit: checks a chat template."""

import argparse
import asyncio
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from agentrl.chat.dialect import UnfitTemplate
from agentrl.errors import RunError
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.monitor.transcript import render_tokens
from agentrl.training.evaluation.audit import audit, load_chat
from agentrl.training.evaluation.audit_scripts import spell_stop_tokens


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentrl audit",
        description="Check that training with a chat template would be right. Only the tokenizer is loaded.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", required=True, help="a hub name or a folder")
    parser.add_argument("--template", metavar="FILE.jinja", help="to use in place of the model's")
    return parser


def run(flags: Sequence[str]) -> None:
    """Prints the scripted conversations with their loss masks, then the notes and faults. A fault exits 1."""
    args = _parser().parse_args(flags)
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
