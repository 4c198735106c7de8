"""A provider for Harbor that needs no container engine: one bubblewrap sandbox, with environment/ as its /app.

Like a container, it outlives the process that started it. While it runs, it has a file in the folder `registry`.
"""

import asyncio
import json
import os
import signal
import subprocess
from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities


class Boxed(BaseEnvironment):
    def __init__(self, *arguments, registry, **keywords):
        super().__init__(*arguments, **keywords)
        self.entry = Path(registry, self.session_id)

    @staticmethod
    def type():
        return "boxed"

    @property
    def capabilities(self):
        return EnvironmentCapabilities(disable_internet=True)

    def _validate_definition(self):
        assert (self.environment_dir / "Dockerfile").is_file()

    async def start(self, force_build):
        command = ["bwrap", "--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--as-pid-1"]
        for folder in ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives"):
            command += ["--ro-bind-try", folder, folder]
        command += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--ro-bind", self.environment_dir, "/context"]
        script = "cp -r /context /app; echo; for _ in {1..600}; do sleep 1; done"
        self.box = subprocess.Popen([*command, "bash", "-c", script], stdout=subprocess.PIPE, env={})
        self.box.stdout.readline()
        self.pid = int(Path(f"/proc/{self.box.pid}/task/{self.box.pid}/children").read_text())
        self.entry.write_text(json.dumps({"pid": self.pid, "network": self.network_policy.network_mode.value}))

    async def stop(self, delete):
        os.kill(self.pid, signal.SIGKILL)
        self.box.communicate()
        self.entry.unlink()

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None, stdin=b""):
        enter = ["nsenter", f"-t{self.pid}", "-U", "-m", "-p", "-n", "-r", "--preserve-credentials"]
        done = await asyncio.to_thread(
            subprocess.run,
            [*enter, "bash", "-c", f"cd /app; {command}"],
            input=stdin,
            capture_output=True,
            env={"PATH": "/usr/local/bin:/usr/bin:/bin", **(env or {})},
        )
        return ExecResult(stdout=done.stdout.decode(), stderr=done.stderr.decode(), return_code=done.returncode)

    async def upload_file(self, source_path, target_path):
        await self.exec(f"cat > {target_path}", stdin=Path(source_path).read_bytes())

    async def upload_dir(self, source_dir, target_dir):
        raise NotImplementedError

    download_file = download_dir = upload_dir
