"""The model answers a question, with as many rounds of tool calls before as it likes."""

from agentrl import (
    Environment,
    Episode,
    LogReplay,
    Observation,
    Reply,
    Step,
    Task,
    is_correct,
    offered_tools,
    run_calls,
)


class ToolsEnvironment(Environment):
    """A task may state the right `calls` and `answers`, and offer its own `tools`. Or it is a logged conversation."""

    rewards = ("success", "progress", "unfinished", "malformed")
    replay: LogReplay | None = None
    single_turn = False

    async def reset(self, task: Task) -> Observation:
        if LogReplay.fits(task):
            self.replay = LogReplay(task, self.tools)
            return Observation(task.messages, self.replay.tools)

        runnable = {tool.name for tool in self.tools}
        self.tools = offered_tools(task, self.tools)
        can_run_any = any(tool.name in runnable for tool in self.tools)

        # Where nothing can run, errors would only draw further calls, which then count against the model.
        only_calls_matter = bool(self.tools) and not can_run_any and not task.answers
        self.single_turn = bool(task.extra.get("single_turn")) or only_calls_matter
        return Observation(task.messages, self.tools)

    async def step(self, reply: Reply) -> Step:
        if self.replay:
            return await self.replay.step(reply)
        if not reply.calls or self.single_turn:
            return Step(done=True)
        return Step(await run_calls(reply.calls, self.tools))

    def succeeded(self, episode: Episode) -> bool | None:
        if self.replay:
            return self.replay.succeeded()
        task = episode.task
        if task.calls == () and not self.single_turn and not episode.answer.strip():
            return False  # where no call is right, silence would pass for it
        return is_correct(episode)

    def demonstrate(self, task: Task) -> list[Reply]:
        """The row's calls, at once unless it says `sequential`, and then its `reply` or else its answers."""
        if task.calls is None:
            return []
        if task.calls and task.extra.get("single_turn"):
            return [Reply(calls=task.calls)]

        final_message = task.extra.get("reply") or None
        if final_message is None and task.answers:
            final_message = f"The answer is {' and '.join(task.answers)}."
        if not isinstance(final_message, str):
            return []

        if task.extra.get("sequential"):
            return [*(Reply(calls=(call,)) for call in task.calls), Reply(final_message)]
        if task.calls:
            return [Reply(calls=task.calls), Reply(final_message)]
        return [Reply(final_message)]
