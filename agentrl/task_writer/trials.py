"""Plays a task in the environment that will train on it, each time with new sessions of the real tools."""

from collections.abc import Sequence

from agentrl.config.settings import RolloutSettings
from agentrl.episode import Call, Episode, Reply, Task
from agentrl.rollout.fixed_policies import POLICIES
from agentrl.rollout.rewards.terms import progress, solves
from agentrl.rollout.session import EnvSpec
from agentrl.rollout.sources import ApiSource, ReplySource, SavedSource
from agentrl.system.files import strict_json
from agentrl.task_writer.facts import has_failed, read_facts
from agentrl.task_writer.plans import Plan
from agentrl.task_writer.words import mentions
from agentrl.task_writer.writer import Writer
from agentrl.tools.state import without_running_tools

UNREPEATABLE = "its calls gave other results the second time"
SPARE_TURNS = 2  # for the writer's solution: its answer, and one call that the plan does not have


class Trials:
    """`blank` is a task that has the tools and the state of all, and asks nothing."""

    def __init__(self, spec: EnvSpec, blank: Task) -> None:
        self._spec = spec
        self.blank = blank

    async def play(self, task: Task, source: ReplySource, turns: int = RolloutSettings.turns) -> Episode:
        async with self._spec.open(task, RolloutSettings(turns=turns)) as session:
            return await session.play(source)

    async def results_of(self, calls: Sequence[Call]) -> list[str]:
        """Of calls that are made one after another, in one episode."""
        source = SavedSource([Reply(calls=(call,)) for call in calls])
        return _results(await self.play(self.blank, source, len(calls) + 1))

    async def find_fault(self, task: Task, plan: Plan) -> str | None:
        """Why the reward would be wrong on this task, if it would."""
        with without_running_tools():
            for name, policy in POLICIES.items():
                episode = await self.play(task, policy(task))
                if solves(episode) or progress(episode):
                    return f'the reward would pay the policy "{name}"'

        final = Reply(f"The answer is {task.answers[0]}." if task.answers else "Done.")
        episode = await self.play(task, SavedSource([*(Reply(calls=(call,)) for call in plan.calls), final]))
        results = _results(episode)
        is_same = all(link.fact in read_facts(plan.calls[link.step].name, results[link.step]) for link in plan.needed)
        if not is_same or any(map(has_failed, results)):
            return UNREPEATABLE
        prompt = strict_json.dumps([episode.messages[0]["content"], episode.tools])
        if any(mentions(prompt, answer) for answer in task.answers):
            return "its answer stands in the prompt"
        return None if solves(episode) else "its answer can't be checked"

    async def is_solved_by(self, writer: Writer, task: Task) -> bool:
        """From the request alone."""
        source = ApiSource(writer, 0.0, writer.max_new_tokens)
        return bool(solves(await self.play(task, source, len(task.calls or ()) + SPARE_TURNS)))

    async def still_holds(self, task: Task) -> bool:
        """Whether a task that was written earlier has kept its solution."""
        results = await self.results_of(task.calls or ())
        return not any(map(has_failed, results)) and all(mentions(results[-1], answer) for answer in task.answers)


def _results(episode: Episode) -> list[str]:
    return [message["content"] for message in episode.messages if message["role"] == "tool"]
