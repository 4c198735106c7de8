"""Grade-school word problems, with Python in a sandbox. Only the answer pays."""

import re

from agentrl import Call, Environment, Observation, Reply, Step, Task, run_calls

SUM = re.compile(r"<<([^<>=]+)=[^<>]*>>")  # how GSM8K's solutions mark each use of a calculator


class Gsm8kPython(Environment):
    rewards = ("format", "unfinished", "answer")
    uses = ("python",)

    async def reset(self, task: Task) -> Observation:
        return Observation(task.messages, self.tools)

    async def step(self, reply: Reply) -> Step:
        return Step(await run_calls(reply.calls, self.tools)) if reply.calls else Step(done=True)

    def demonstrate(self, task: Task) -> list[Reply]:
        """One call with the sums of the row's worked solution."""
        if not (sums := SUM.findall(task.extra.get("solution", ""))) or not task.answers:
            return []
        code = "\n".join(f"print({expression})" for expression in sums)
        return [Reply(calls=(Call("python", {"code": code}),)), Reply(f"The answer is {task.answers[0]}.")]
