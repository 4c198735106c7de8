"""Runs an `--agent.command` for one episode, in the host process, and reads its result."""

import ast
import asyncio
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from typing import IO

from agentrl.environment import Endpoint
from agentrl.episode import Json, Reply
from agentrl.errors import MAX_ERROR_CHARS
from agentrl.system.processes import kill_tree
from agentrl.system.secrets import redacted
from agentrl.system.timeouts.faults import CallFault

MAX_RESULT_BYTES = 16 * 2**20

_VALUE = r"([-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|true|false|nan)"
_LIKE_A_RESULT = re.compile(
    rf"""^[ \t"\[]*{_VALUE}[ \t"\]]*$|\breward["']?\s*[:=]|(?<=[{{,])\s*["']?(success|answer)["']?\s*:"""
    rf"""|\b(score|success|result|accuracy|correct|passed|grade)["']?\s*[:=]\s*{_VALUE}""",
    re.IGNORECASE,
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LOG_KEYS = frozenset({"level", "levelname", "severity", "logger", "event", "msg"})


class UnreadableResult(CallFault):
    """The agent ended well, but what it returned can't be taken as a result."""


def client_variables(base_url: str, api_key: str) -> dict[str, str]:
    """The variables from which OpenAI's and Anthropic's clients take their address and key."""
    root_url = base_url.removesuffix("/v1")
    return {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,  # LangChain and LiteLLM prefer these names
        "OPENAI_API_KEY": api_key,
        "ANTHROPIC_BASE_URL": root_url,
        "ANTHROPIC_API_BASE": root_url,
        "ANTHROPIC_API_URL": root_url,
        "ANTHROPIC_API_KEY": api_key,
    }


async def run_command(arguments: Sequence[str], row: Json, endpoint: Endpoint) -> str:
    """What the command prints for the task in `row`. Its output also goes to stderr, which is the log."""
    # Files and not pipes, which a process that the agent leaves behind would hold open. They have no names, so even a
    # kill leaves none behind.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        stdin.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
        stdin.seek(0)
        process = await asyncio.create_subprocess_exec(
            *arguments,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env=os.environ | client_variables(endpoint.base_url, endpoint.api_key),
            start_new_session=True,
        )
        try:
            status = await process.wait()
        finally:
            kill_tree(process)
            copy_to_log(sys.stderr.buffer, row["id"], [stdout, stderr])

        if status:
            raise CallFault(f"it ended with status {status}. {last_words(stderr)}".strip())
        return _tail(stdout)


def read_result(output: str, replies: Sequence[Reply]) -> Json | None:
    """The object that the output ends with, or None if it holds no result. Raises UnreadableResult.

    Nothing else is read as one, since a bare number, or an object further up, may be a tool's result. What only echoes
    the model's `replies` is no result, or the model would write its own reward.
    """
    lines = [line.rstrip() for line in _COLOUR.sub("", output).split("\n") if line.strip()]
    if not lines:
        return None
    said = _words(repr([[call.arguments for call in reply.calls] for reply in replies]))
    said += "".join(_words(f"{reply.text} {reply.content}") for reply in replies)

    start = len(lines) - 1
    if lines[-1] == "}":  # an indented object
        start = max((index for index, line in enumerate(lines) if line.startswith("{")), default=start)
    text = "\n".join(lines[start:]).strip()
    result = _parse_object(text)
    if result is not None and ("reward" in result or not _LOG_KEYS & result.keys()):
        is_echo = any(_words(spelling) in said for spelling in (text, repr(result)))
        if not result or not is_echo or list(result) == ["answer"]:  # the answer is the model's to give
            return result
        del lines[start:]

    for line in reversed(lines):
        if (match := _LIKE_A_RESULT.search(line)) and _words(line[match.start() :]) not in said:
            raise UnreadableResult(
                f"the agent printed `{_quoted(line)}`, but its output does not end with a result. End it with a JSON "
                'object such as {"reward": 1.0}, or {} for no result, and write logs to stderr.'
            )
    return None


def _words(text: str) -> str:
    """Its words, numbers and braces between spaces. They are the same whether JSON or Python has written it."""
    words = re.findall(r"[{}]|-?\w+(?:\.\d+)?", _COLOUR.sub("", text).lower())
    return f" {' '.join(words)} "


def _parse_object(text: str) -> Json | None:
    """A JSON object, or a dict as Python prints it."""
    if not text.startswith("{"):
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(value, dict):
            return value
    return None


def _quoted(line: str) -> str:
    return redacted(line).strip()[:MAX_ERROR_CHARS]


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - MAX_RESULT_BYTES))
    return file.read().decode(errors="replace").rstrip()


def last_words(output: IO[bytes]) -> str:
    return _quoted(_tail(output).rpartition("\n")[2])


def copy_to_log(log: IO[bytes], task_id: str, outputs: Sequence[IO[bytes]], most: int = sys.maxsize) -> None:
    """Of each output, the last `most` bytes."""
    if any(output.seek(0, os.SEEK_END) for output in outputs):
        log.write(f"--- task {task_id}\n".encode())
    for output in outputs:
        output.seek(max(0, output.seek(0, os.SEEK_END) - most))
        shutil.copyfileobj(output, log)
    log.flush()
