"""The model works on a task's files with a shell, in a private copy of them. Then the task's tests give the reward.

Tasks are folders in Harbor's layout. docs/how-to/workspaces.md describes them, and the settings.
"""

import contextlib
import hashlib
import os
import runpy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentrl import Call, Environment, Episode, Observation, Reply, Step, Task, Tool, Workspace, run_calls

GENERATOR = Path(__file__).parents[1] / "datasets" / "generate_workspace.py"
NOT_RUN = "Not run, since the call before it was stopped."


def tests(episode: Episode) -> float:
    return episode.state["tests"]["reward"]


class WorkspaceEnvironment(Environment):
    """A reply without a call ends the episode. However it ends, the tests judge the files as they are then."""

    rewards = (tests,)

    def __init__(
        self,
        tools: Sequence[Tool] = (),
        *,
        runtime: str = "local",
        command_timeout: float = 60.0,
        test_timeout: float = 240.0,
        output_chars: int = 2000,
        memory_mb: int | None = None,
        disk_mb: int | None = None,
        processes: int = 256,
        network: bool = False,
        harbor_python: str | None = None,  # no Path, which would be resolved out of its virtual environment
        harbor_args: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(tools)
        self.settings: dict[str, Any] = {
            "runtime": runtime,
            "command_timeout": command_timeout,
            "test_timeout": test_timeout,
            "output_chars": output_chars,
            "memory_mb": memory_mb,
            "disk_mb": disk_mb,
            "processes": processes,
            "network": network,
            "harbor_python": harbor_python,
            "harbor_args": harbor_args,
        }
        self.state: dict[str, Any] = {}

    def load_tasks(self, split: str) -> list[dict[str, Any]]:
        """The built-in tasks are written to the user's cache, since a task is a folder."""
        generator = runpy.run_path(str(GENERATOR))
        if split not in generator["SIZES"]:
            return []
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "agentrl", "workspace-tasks")
        folder = cache / f"{split}-{hashlib.sha256(GENERATOR.read_bytes()).hexdigest()[:12]}"
        if not folder.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                generator["write_split"](Path(scratch, split), split, generator["SIZES"][split])
                with contextlib.suppress(OSError):  # another rank was faster
                    Path(scratch, split).rename(folder)
        return [row | {"id": f"{split}/{row['id']}"} for row in Workspace.rows(folder)]

    async def reset(self, task: Task) -> Observation:
        self.workspace = Workspace(task, **self.settings)
        await self.workspace.open()
        return Observation(task.messages, self.workspace.tools, self.state)

    async def step(self, reply: Reply) -> Step:
        messages = []
        self.workspace.was_stopped = False
        for call in reply.calls:  # in order, since each may need the files of the last
            if self.workspace.was_stopped:
                messages.append({"role": "tool", "name": call.name, "content": NOT_RUN})
            else:
                messages += await run_calls([call], self.workspace.tools)
        return Step(messages, done=not reply.calls or self.workspace.is_out_of_time)

    def agent_workspace(self) -> Workspace:
        return self.workspace

    async def succeeded(self, episode: Episode) -> bool:
        self.state["tests"] = await self.workspace.verify()
        return self.state["tests"]["reward"] >= 1

    async def close(self) -> None:
        if hasattr(self, "workspace"):
            await self.workspace.close()

    async def check_task(self, task: Task) -> str | None:
        return await Workspace(task, **self.settings).find_fault()

    def demonstrate(self, task: Task) -> list[Reply]:
        command = Workspace(task, **self.settings).solution
        return [Reply(calls=(Call("bash", {"command": command}),)), Reply("Done.")] if command else []
