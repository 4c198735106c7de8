"""agentrl eval"""

import argparse
import asyncio
import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

from agentrl import strict_json
from agentrl.assembly import load_tasks, open_agent
from agentrl.config import Config, parse_config
from agentrl.episode import Json
from agentrl.evaluation.accuracy import evaluate, verdict
from agentrl.run.folder import require_unused, write_lines
from agentrl.settings import LoraSettings


async def _evaluate(config: Config, out: Path | None) -> Json:
    tasks = load_tasks(config.env, config.data, "data")[: config.eval.limit]
    with tempfile.TemporaryDirectory(prefix="agentrl-") as scratch:
        async with open_agent(config, tasks, Path(scratch)) as agent:
            await agent.engine.update_weights(agent.policy, version=0)
            means, episodes = await evaluate(agent.rollouts, agent.engine, tasks)
    if out:
        write_lines(out / "results.jsonl", map(verdict, episodes))
    return means


def run(flags: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="agentrl eval",
        description="Play each task once, greedily, and measure answer and call accuracy.",
        epilog="The settings of agentrl train work too, such as --env, --tools, --engine and --config.",
        allow_abbrev=False,
    )
    parser.add_argument("--data", required=True, help="a task file, or heldout or hard for the built-in ones")
    parser.add_argument("--model", required=True, help="a hub name or a folder, such as RUN/model")
    parser.add_argument("--out", type=Path, help="a new folder for results.jsonl, which has a line for each task")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options, rest = parser.parse_known_args(flags)
    config = parse_config([*rest, f"--data={options.data}", f"--model={options.model}"], parser.prog)
    if options.out:
        require_unused(options.out)
    means = asyncio.run(_evaluate(dataclasses.replace(config, lora=LoraSettings(rank=0)), options.out))
    shown = (f"{name:<16}{'-' if value is None else round(value, 3)}" for name, value in means.items())
    print(strict_json.dumps(means) if options.json else "\n".join(shown))
