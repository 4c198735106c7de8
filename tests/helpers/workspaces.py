"""Task folders in Harbor's layout, and playing in their workspaces."""

import asyncio

from agentrl import Workspace

REWARD = "/logs/verifier/reward.txt"
TEST = f'#!/bin/bash\nif [ "$(cat /app/note.txt)" = mended ]; then echo 1; else echo 0; fi > {REWARD}\n'
FILES = {
    "instruction.md": "Write mended into note.txt.\n",
    "task.toml": 'schema_version = "1.4"\n',
    "environment/Dockerfile": "FROM debian:12\nWORKDIR /app\nCOPY note.txt .\n",
    "environment/note.txt": "broken\n",
    "tests/test.sh": TEST,
    "solution/solve.sh": "#!/bin/bash\necho mended > note.txt\n",
}


def write_task(folder, files=None):
    """A small task, with `files` in place of its own. None leaves one out."""
    for name, content in (FILES | (files or {})).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def play(folder, *commands, **settings):
    """The output of each command, and then the reward."""

    async def episode():
        async with Workspace(folder, **settings) as workspace:
            outputs = [await workspace.bash(command) for command in commands]
            return [*outputs, (await workspace.verify())["reward"]]

    return asyncio.run(episode())
