"""agentrl train"""

import asyncio
from collections.abc import Sequence

from agentrl.config import Config, parse_config


async def _train(config: Config) -> str:
    from agentrl.job import open_job
    from agentrl.run.display import summary

    async with open_job(config) as job:
        from agentrl.loop import train  # it brings torch, which a job with bad input never needs

        sample = await train(job)
    return summary(job.folder.history, sample, job.folder.path)


def run(flags: Sequence[str]) -> None:
    print(asyncio.run(_train(parse_config(flags))))
