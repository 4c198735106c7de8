"""The model answers a question, with as many rounds of tool calls before as it likes."""

from agentrl import Environment, Observation, Reply, Step, Task, offered_tools, run_calls


class ToolsEnvironment(Environment):
    rewards = ("format", "repetition", "unfinished", "calls", "match", "answer", "length", "thinking")

    async def reset(self, task: Task) -> Observation:
        runnable = {tool.name for tool in self.tools}
        self.tools = offered_tools(task, self.tools)
        # Where nothing can run, errors would only draw further calls, which then count against the model.
        stuck = self.tools and not task.answers and not runnable & {tool.name for tool in self.tools}
        self.single_turn = task.extra.get("single_turn") or stuck
        return Observation(task.messages, self.tools)

    async def step(self, reply: Reply) -> Step:
        if not reply.calls or self.single_turn:
            return Step(done=True)
        return Step(await run_calls(reply.calls, self.tools))

    def demonstrate(self, task: Task) -> list[Reply]:
        """The row's calls, then its `reply` or else its answers."""
        if task.calls and task.extra.get("single_turn"):
            return [Reply(calls=task.calls)]
        final = task.extra.get("reply") or (task.answers and f"The answer is {' and '.join(task.answers)}.")
        if task.calls is None or not isinstance(final, str):
            return []
        return [Reply(calls=task.calls), Reply(final)] if task.calls else [Reply(final)]
