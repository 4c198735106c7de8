"""Runs a task's tests, and reads their reward as Harbor does."""

import json
import math
import re
from base64 import b64decode
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from agentrl.tools.workspace.archives import UNPACK, packed, tree
from agentrl.tools.workspace.hooks import undo_steering
from agentrl.tools.workspace.runtime import Runtime
from agentrl.tools.workspace.task import WorkspaceTask

READ_SECONDS = 60.0
LOG_BYTES = 300

_COPY_TESTS = f"""
PATH=/usr/bin:/bin
rm -rf /tests /logs/verifier && mkdir -p /logs/verifier && chmod 777 /logs/verifier && {UNPACK}
"""

# The tests may run the model's code, and that may attack them: stop test.sh once it has written a reward of its own,
# rewrite the rest of test.sh, or stay behind to overwrite the reward.
_RUN_TESTS = """
fail() { echo "$1"; exit 1; }
export TASK_PATH="$PATH" PATH=/usr/bin:/bin
script=$(< /tests/test.sh)

(PATH="$TASK_PATH"; unset TASK_PATH; /tests/test.sh) > /logs/verifier/test-stdout.txt 2>&1
status=$?
cd /logs/verifier || fail "/logs/verifier is gone"
(( status <= 128 || status > 192 )) || fail "test.sh was killed by signal $((status - 128))"
[[ ! -e /tests/test.sh || "$(< /tests/test.sh)" == "$script" ]] || fail "test.sh was changed as it ran"

if kill -0 -1 2>/dev/null; then
  for file in reward.txt reward.json; do
    [[ -f $file ]] || continue
    reward=$(< $file)
    echo 0 > $file && sleep 0.3 && [[ "$(< $file)" == 0 ]] || fail "$file was written after test.sh had ended"
    echo "$reward" > $file
  done
fi
"""
_READ_RESULTS = f"""
PATH=/usr/bin:/bin; cd /logs/verifier || exit
for file in reward.json:65536 reward.txt:65536 test-stdout.txt:{LOG_BYTES}; do
  name=${{file%:*}}
  if [[ -f $name && ! -L $name ]]; then echo "file $name:$(tail -c ${{file#*:}} $name | base64 -w0)"; fi
done
"""
_FILE = re.compile(r"^file ([\w.-]+):([\w+/=]*)$", re.MULTILINE)
_JSON_WRITER = re.compile(rb"reward\.json|rewardkit")  # Harbor's library for tests writes it too


class NoReward(Exception):
    """The tests gave none."""


class Verification(NamedTuple):
    rewards: dict[str, float]  # by name. Unless the tests name one `reward`, that is their mean.
    output: str  # the end of what the tests printed
    undone: list[str]  # the files whose changes were undone before them


async def run_tests(
    task: WorkspaceTask, runtime: Runtime, new_runtime: Callable[[], Runtime], timeout: float
) -> Verification:
    """Raises NoReward."""
    undone = await undo_steering(task, runtime, new_runtime)
    if undone is None:
        raise NoReward("the workspace could not be made ready for them")
    entries = list(tree((task.folder / "tests").resolve(), "/tests"))
    with await packed(entries, script="/tests/test.sh") as tests:
        ran = await runtime.run(_COPY_TESTS, task.verifier.as_root(), READ_SECONDS, tests)
    if ran.ok:
        ran = await runtime.run(_RUN_TESTS, task.verifier, timeout)
    if not ran.ok:
        raise NoReward(ran.stopped or ran.text.rpartition("\n")[2])

    results = await runtime.run(_READ_RESULTS, task.verifier, READ_SECONDS)
    files = {name: b64decode(data).decode(errors="replace") for name, data in _FILE.findall(results.text)}
    if "reward.json" in files and _write_only_text([source for source, _ in entries]):
        del files["reward.json"]  # it would win, and so the model's code might have written it
    said = " ".join(files.get("test-stdout.txt", "").split())
    try:
        return Verification(_read_rewards(files), said, undone)
    except (ValueError, OverflowError, RecursionError) as error:
        raise NoReward(f"{error}. Their output ends: {said}" if said else str(error)) from None


def _write_only_text(tests: list[Path]) -> bool:
    texts = [file.read_bytes() for file in tests if file.is_file()]
    return any(b"reward.txt" in text for text in texts) and not any(_JSON_WRITER.search(text) for text in texts)


def _read_rewards(files: dict[str, str]) -> dict[str, float]:
    name = "reward.json" if "reward.json" in files else "reward.txt"
    if name not in files:
        raise ValueError("they wrote neither reward.txt nor reward.json in /logs/verifier")
    try:
        rewards = json.loads(files[name]) if name == "reward.json" else {"reward": float(files[name])}
    except ValueError:
        rewards = {}
    values = rewards.values() if isinstance(rewards, dict) else ()
    if not values or not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
        raise ValueError(f"{name} holds no finite reward, but {files[name].strip()[:80]!r}")
    return {"reward": fmean(values)} | {key: float(value) for key, value in rewards.items()}
