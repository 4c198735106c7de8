"""Grade-school word problems, with a calculator. Only the answer pays, however many calls it took."""

import re

from agentrl import Call, Environment, Observation, Reply, Step, Task, run_calls

SUM = re.compile(r"<<([^<>=]+)=[^<>]*>>")  # how GSM8K's solutions mark each use of a calculator


class Gsm8k(Environment):
    rewards = ("format", "unfinished", "answer")

    async def reset(self, task: Task) -> Observation:
        self.tools = [tool for tool in self.tools if tool.name == "calculate_math"]
        return Observation(task.messages, self.tools)

    async def step(self, reply: Reply) -> Step:
        return Step(await run_calls(reply.calls, self.tools)) if reply.calls else Step(done=True)

    def demonstrate(self, task: Task) -> list[Reply]:
        """The row's worked solution, with a call for each sum in it."""
        if "solution" not in task.extra or not task.answers:
            return []
        *parts, rest = SUM.split(task.extra["solution"])
        steps = zip(parts[::2], parts[1::2], strict=True)
        calls = [Reply(text.strip(), (Call("calculate_math", {"expression": sum_}),)) for text, sum_ in steps]
        return [*calls, Reply(f"{rest.strip()}\nThe answer is {task.answers[0]}.".strip())]
