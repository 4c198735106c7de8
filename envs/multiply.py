"""The product of two whole numbers, without tools. Only the exact one pays."""

from agentrl import Environment, Observation, Reply, Step, Task

SYSTEM = {"role": "system", "content": "You are a calculator. For example: 6 * 7 = 42"}


class Multiply(Environment):
    rewards = ("answer", "unfinished")

    async def reset(self, task: Task) -> Observation:
        if not task.answers:
            raise ValueError(
                'it has no "answers". datasets/generate_multiply.py writes tasks for any range of factors.'
            )
        return Observation(task.messages if task.messages[0]["role"] == "system" else (SYSTEM, *task.messages))

    async def step(self, reply: Reply) -> Step:
        return Step(done=True)

    def demonstrate(self, task: Task) -> list[Reply]:
        return [Reply(f"{task.messages[-1]['content']} {answer}") for answer in task.answers[:1]]
