"""The model answers a question, with as many rounds of tool calls before as it likes."""

from agentrl import Environment, Observation, Reply, Step, Task, offered_tools, run_calls


class ToolsEnvironment(Environment):
    rewards = ("format", "repetition", "unfinished", "calls", "answer", "length", "thinking")

    async def reset(self, task: Task) -> Observation:
        self.tools = offered_tools(task, self.tools)
        return Observation(task.messages, self.tools)

    async def step(self, reply: Reply) -> Step:
        if not reply.calls:
            return Step(done=True)
        return Step(await run_calls(reply.calls, self.tools))

    def demonstrate(self, task: Task) -> list[Reply]:
        """The row's calls, then its `reply` or else its answers."""
        final = task.extra.get("reply") or (task.answers and f"The answer is {' and '.join(task.answers)}.")
        if task.calls is None or not isinstance(final, str):
            return []
        return [Reply(calls=task.calls), Reply(final)] if task.calls else [Reply(final)]
