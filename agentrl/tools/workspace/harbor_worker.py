"""Runs Harbor's environments, in an interpreter that has Harbor. One such process serves all episodes.

When agentrl ends, however it does, this process stops the environments that are left.
"""

import asyncio
import base64
import hashlib
import tempfile
import uuid
from pathlib import Path
from typing import Any

from agentrl.episode import Json
from agentrl.system.workers import ParentPipe


class HarborEnvironments:
    """Each public method answers the requests of its name. `key` names one workspace."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._environments: dict[str, Any] = {}
        self._starting: dict[str, asyncio.Task[None]] = {}
        self._checked: set[str] = set()

    async def create(self, key: str, runtime: str, folder: str, networks: list[Json], overrides: Json) -> None:
        """Harbor's constructors refuse what their provider can't do. Nothing starts yet."""
        from harbor.environments.factory import EnvironmentFactory
        from harbor.models.task.config import NetworkPolicy
        from harbor.models.task.task import Task
        from harbor.models.trial.config import EnvironmentConfig
        from harbor.models.trial.paths import TrialPaths

        if ":" not in runtime and runtime not in (names := EnvironmentFactory.registered_names()):
            raise ValueError(f"there is no such runtime. There are: local, {', '.join(names)}")
        config = EnvironmentConfig(**{"import_path" if ":" in runtime else "type": runtime}, **overrides)
        if runtime not in self._checked:
            EnvironmentFactory.run_preflight(config.type, config.import_path, config.kwargs)
            self._checked.add(runtime)

        task = Task(folder)
        baseline, *phases = (NetworkPolicy(**network) for network in networks)
        self._environments[key] = EnvironmentFactory.create_environment_from_config(
            config=config,
            environment_dir=task.paths.environment_dir,
            environment_name=f"agentrl-{hashlib.sha256(folder.encode()).hexdigest()[:16]}",  # which names its image
            session_id=f"agentrl-{key}",
            trial_paths=TrialPaths(self._scratch),
            task_env_config=task.config.environment,
            network_policy=baseline,
            phase_network_policies=phases,
        )

    async def start(self, key: str) -> None:
        environment = self._environments[key]

        async def start() -> None:
            async with asyncio.timeout(environment.task_env_config.build_timeout_sec):
                await environment.start(force_build=False)
            await environment.run_healthcheck()

        self._starting[key] = asyncio.create_task(start())
        await self._starting[key]

    async def run(self, key: str, command: str, network: Json, stdin: str | None, **options: Any) -> Json:
        """`stdin` is in base64. The command finds its file in the variable INPUT."""
        from harbor.models.task.config import NetworkPolicy

        environment = self._environments[key]
        await environment.set_network_policy(NetworkPolicy(**network))
        target = "/dev/null"
        if stdin is not None:
            target = f"/tmp/.agentrl-{uuid.uuid4().hex}"
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                (file := Path(folder, "input")).write_bytes(base64.b64decode(stdin))
                file.chmod(0o644)
                await environment.upload_file(file, target)
        result = await environment.exec(f"INPUT={target}; {command}", **options)
        return {"status": result.return_code, "output": (result.stdout or "") + (result.stderr or "")}

    async def stop(self, key: str) -> None:
        environment = self._environments.pop(key, None)
        if starting := self._starting.pop(key, None):
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
            await environment.stop(delete=True)

    async def stop_all(self) -> None:
        await asyncio.gather(*map(self.stop, list(self._environments)), return_exceptions=True)


async def _serve(parent: ParentPipe, environments: HarborEnvironments) -> None:
    async def answer(number: int, method: str, arguments: Json) -> None:
        try:
            response = {"result": await getattr(environments, method)(**arguments)}
        except (Exception, SystemExit) as error:  # Harbor's checks exit
            response = {"error": " ".join(str(error).split())[-500:] or type(error).__name__}
        parent.send({"number": number, **response})

    running: dict[asyncio.Task[None], str] = {}
    while request := await asyncio.to_thread(next, parent, None):
        task = asyncio.create_task(answer(**request))
        running[task] = request["method"]
        task.add_done_callback(running.pop)

    await environments.stop_all()
    await asyncio.gather(*(task for task, method in running.items() if method == "stop"))


def main() -> None:
    parent = ParentPipe(may_finish=True)
    with tempfile.TemporaryDirectory(prefix="agentrl-") as scratch:
        asyncio.run(_serve(parent, HarborEnvironments(Path(scratch))))


if __name__ == "__main__":
    main()
