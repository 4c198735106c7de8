"""agentrl chat: talks to a model in the terminal."""

import argparse
import asyncio
import dataclasses
import sys
from collections.abc import Sequence

from agentrl.config.config import Config
from agentrl.config.parsing import parse_config
from agentrl.config.settings import AgentSettings
from agentrl.episode import Message
from agentrl.rollout.conversation import Conversation
from agentrl.runs.monitor.safe_text import printable
from agentrl.system.files import strict_json
from agentrl.system.timeouts.threads import UserThread
from agentrl.training.setup.environments import open_env_tools
from agentrl.training.setup.sampling import open_inference


def run(flags: Sequence[str]) -> None:
    """Answers each line of stdin, until that ends."""
    parser = argparse.ArgumentParser(
        prog="agentrl chat",
        description="Talk to a model, which may call tools. /new starts over, and Ctrl-D ends.",
        epilog="The settings of agentrl train work too, such as --tools, --config and --rollout.max_new_tokens.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", required=True, help="a hub name or a folder, such as RUN/model")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--sample", action="store_true", help="sample at rollout.temperature, and not greedily")
    args, setting_flags = parser.parse_known_args(flags)
    config = parse_config([*setting_flags, f"--model={args.model}"], parser.prog)
    config = dataclasses.replace(config, agent=AgentSettings())  # the person takes its place
    asyncio.run(_talk(config, args.system, args.sample))


async def _talk(config: Config, system: str | None, sample: bool) -> None:
    with open_env_tools(config) as tools:
        async with open_inference(config, tasks=()) as inference:
            conversation = Conversation(inference.runner, inference.engine, tools, system, greedy=not sample)
            keyboard = UserThread()
            while True:
                if sys.stdin.isatty():
                    print("> ", end="", file=sys.stderr, flush=True)
                line = await asyncio.wrap_future(keyboard.submit(sys.stdin.readline))
                if not line:
                    return
                if line.strip() == "/new":
                    conversation.start_over()
                elif line.strip():
                    await conversation.say(line.strip(), _show)


def _show(message: Message) -> None:
    """The model's words go to stdout, and its calls and their results to stderr."""
    if message["role"] == "tool":
        print(printable(f"  = {message['content']}"), file=sys.stderr)
        return
    if message["content"]:
        print(printable(message["content"]), flush=True)
    for call in message.get("tool_calls", ()):
        function = call["function"]
        print(printable(f"  {function['name']} {strict_json.dumps(function['arguments'])}"), file=sys.stderr)
