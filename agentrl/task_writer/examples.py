"""The writer's values for parameters that take none of the known ones, such as a city or the text of a note."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from agentrl.environment import Tool
from agentrl.episode import Json
from agentrl.system.files import strict_json
from agentrl.task_writer.knowledge import Knowledge
from agentrl.task_writer.writer import Writer

SHOWN_RESULTS = 3
SHOWN_USED = 20
SHOWN_STATE_CHARS = 1000
MAX_BARREN = 3  # requests in a row without a new example, after which the old ones serve again


@dataclass
class _Stock:
    unused: list[Json] = field(default_factory=list)
    used: list[Json] = field(default_factory=list)
    requests: int = 0
    barren: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Examples:
    """Hands out each example once, and asks for more when they run out. `state` is what the tools start with."""

    def __init__(self, writer: Writer, knowledge: Knowledge, state: Json) -> None:
        self._writer = writer
        self._knowledge = knowledge
        self._state = state
        self._stocks: defaultdict[tuple[str, ...], _Stock] = defaultdict(_Stock)

    async def take(self, tool: Tool, parameters: Sequence[str], rng: random.Random) -> Json | None:
        stock = self._stocks[tool.name, *parameters]
        async with stock.lock:
            if not stock.unused and stock.barren < MAX_BARREN:
                context = self._context(stock, rng)
                stock.requests += 1
                for example in await self._writer.examples(tool, parameters, context, rng.getrandbits(31)):
                    if example not in stock.used and example not in stock.unused:
                        stock.unused.append(example)
                stock.barren = 0 if stock.unused else stock.barren + 1
            if stock.unused:
                stock.used.append(stock.unused.pop(0))
                return stock.used[-1]
        return rng.choice(stock.used) if stock.used else None

    def _context(self, stock: _Stock, rng: random.Random) -> list[str]:
        """A weak writer copies whatever it is shown, fit or not, so every other request goes without."""
        if stock.requests % 2 == 0:
            return []
        steps = list(self._knowledge.look_ups.values())
        lines = [step.told() for step in rng.sample(steps, min(len(steps), SHOWN_RESULTS))]
        if self._state:
            lines.append(f"The tools hold: {strict_json.dumps(self._state)[:SHOWN_STATE_CHARS]}")
        if stock.used:
            lines.append(f"These examples are saved already: {strict_json.dumps(stock.used[-SHOWN_USED:])}")
        return lines
