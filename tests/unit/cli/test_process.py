"""The settings that the command gives its own process."""

import os
import subprocess
import sys

import pytest

from agentrl.cli.process import NO_THREAD_CACHE

AS_A_LIBRARY = "import sys; from agentrl.cli import main; sys.exit(main())"


@pytest.mark.skipif(sys.platform != "linux", reason="it tunes glibc")
@pytest.mark.parametrize(
    ("program", "given", "expected"),
    [
        (["-m", "agentrl"], None, NO_THREAD_CACHE["GLIBC_TUNABLES"]),
        (["-m", "agentrl"], "glibc.malloc.perturb=0", "glibc.malloc.perturb=0"),
        (["-c", AS_A_LIBRARY], None, "None"),
    ],
)
def test_only_the_command_itself_restarts_without_glibcs_thread_cache(tmp_path, program, given, expected):
    report = "import os; print(os.getpid(), os.environ.get('GLIBC_TUNABLES'), input(), flush=True); os._exit(0)"
    (tmp_path / "env.py").write_text(report)
    variables = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    command = [sys.executable, *program, "train", "--env", "env.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    process = subprocess.Popen(
        command, cwd=tmp_path, env=variables | ({"GLIBC_TUNABLES": given} if given else {}), **pipes
    )
    assert process.communicate("typed\n")[0].split() == [str(process.pid), expected, "typed"]
