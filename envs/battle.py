"""The model writes a script for its units, and earns the script's win rate. It may get to revise it."""

import re
import textwrap

from agentrl import Environment, Episode, Observation, Reply, Step, StopReason, Task

RULES = """Write act(allies, enemies) in a Python code block. It is called twice a second, and returns a list with an \
order for each ally: an enemy to chase and attack, or "north", "south", "east", "west" or "stop".
A unit has kind, x, y, health, range and cooldown (0 when it can fire). distance(a, b) measures, MOVES lists the four \
moves, and ahead(unit, move) is where one leads. x and y run from 0 to 32, and the edge kills. Win within 50 seconds."""
BLOCK = re.compile(r"^[ \t]*(`{3,})[^`\n]*\n(.*?)\1", re.MULTILINE | re.DOTALL)


def _last(episode: Episode) -> dict[str, float]:
    """The last script's result. A reply that was cut off has none."""
    return {} if episode.stop is StopReason.LENGTH else episode.state["attempts"][-1]


def win_rate(episode: Episode) -> float:
    return _last(episode).get("win_rate", 0.0)


def damage(episode: Episode) -> float | None:
    return _last(episode).get("shaping")


def summary(result: dict) -> str:
    if "error" in result:
        return f"The script failed: {result['error']}"
    text = f"The script won {result['win_rate']:.0%} of the time, and took {result['damage']:.0%} of enemy health."
    for battle in [battle for battle in result.get("battles", ()) if not battle["won"]][:1]:
        left = f"{battle['allies_left']} allies and {battle['enemies_left']} enemies were left"
        text += f" In one that it did not win, {left} after {battle['ticks'] / 2:g} seconds."
    return text


class Battle(Environment):
    rewards = (win_rate, damage)
    uses = ("battle",)

    async def reset(self, task: Task) -> Observation:
        inside = task.extra.get("extra_info")  # where verl's rows keep such things
        row = {**(inside if isinstance(inside, dict) else {}), **task.extra}
        self.task = {"map": row.get("map"), "seed": row.get("seed", 0)}
        if (
            not isinstance(row.get("map"), str)
            or type(self.task["seed"]) is not int
            or not 0 <= self.task["seed"] < 10**6
        ):
            raise ValueError('a task names its "map", and may have a "seed" from 0 to 999999')
        self.referee = next(tool for tool in self.tools if tool.name == "battle").run
        self.rules = await self.referee({"map": row["map"]})
        self.state: dict = {"attempts": []}
        *earlier, last = task.messages
        system = (
            []
            if task.messages[0]["role"] == "system" or not self.rules["briefing"]
            else [{"role": "system", "content": RULES}]
        )
        question = last | {"content": f"{self.rules['briefing']} {last['content']}".strip()}
        return Observation([*system, *earlier, question], state=self.state)

    async def step(self, reply: Reply) -> Step:
        if blocks := BLOCK.findall(reply.content):
            script = textwrap.dedent(blocks[-1][1]).strip()
            result = {"script": script} | await self.referee(self.task | {"script": script})
        else:
            result = {"script": None, "win_rate": 0.0, "error": "the reply has no code block"}
        self.state["replay"] = result.pop("replay", None)
        self.state["attempts"].append(result)
        if result["win_rate"] == 1 or len(self.state["attempts"]) >= self.rules["attempts"]:
            return Step(done=True)
        return Step([{"role": "user", "content": f"{summary(result)}\nWrite a better one."}])

    def demonstrate(self, task: Task) -> list[Reply]:
        """The row's `script`, for as many attempts as it is asked for."""
        return [Reply(f"```python\n{task.extra['script'].strip()}\n```")] * 100 if task.extra.get("script") else []
