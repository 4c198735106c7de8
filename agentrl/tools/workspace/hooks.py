"""Undoes the changes by which a model could steer the tests, in place of doing the task."""

import contextlib
import io
import os
import posixpath
import re
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO

from agentrl.tools.workspace.archives import UNPACK
from agentrl.tools.workspace.dockerfile import VARIABLES
from agentrl.tools.workspace.runtime import Runtime
from agentrl.tools.workspace.task import WorkspaceTask

MAX_SOLUTION_FILE_BYTES = 2**20
UNDO_SECONDS = 120.0

_ALWAYS, _IF_IN_IMAGE, _IF_NEW = (True, False), (True,), (False,)  # by whether the image has the file
_PACK = "tar -c -C / --no-recursion --hard-dereference --ignore-failed-read --null -T - 2>/dev/null"

# Python or pytest loads these without being asked to.
_LOADED = re.compile(
    r".*/((conftest|sitecustomize|usercustomize)(\.[^/]*|/__init__\.[^/]*)?|entry_points\.txt|pyvenv\.cfg"
    r"|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml|(site|dist)-packages/[^/]*\.pth)",
    re.DOTALL,
)
# Many tools read these. One can steer pytest only if it names it, in plain letters or in TOML's escapes.
_SHARED_CONFIGS = ("setup.cfg", "tox.ini", "pyproject.toml")
_LIST_HARMLESS = r"""PATH=/usr/bin:/bin; cd /; while IFS= read -rd '' file; do
  [[ -f $file && ! -L $file ]] && ! grep -qaE 'pytest|\\[uUx]' -- "$file" && printf '%s\0' "$file"
done"""
_TEST = re.compile(r"test_.*\.pyc?|.*_test\.(py|go)|.*\.(test|spec)\.[jt]sx?|(run_)?tests?\.(sh|py)")
_PYTEST = {"pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py"}
_MODULES = _PYTEST | sys.stdlib_module_names
_MODULE_FILE = re.compile(r"(\w+)(\.pyc?|\..*so|/__init__\..*)")
_RUNNERS = ("python", "pytest")  # which this machine's system may lack


async def undo_steering(task: WorkspaceTask, runtime: Runtime, new_runtime: Callable[[], Runtime]) -> list[str] | None:
    """Ends the model's work, and makes those files as they are in the image. Returns them, or None if it could not."""
    changed = await runtime.end_work()
    suspects = _suspects(task, changed, runtime) if changed else {}
    phase = task.verifier.as_root()
    if shared := [path for path in suspects if posixpath.basename(path) in _SHARED_CONFIGS]:
        with _listed(shared) as listing:
            ran = await runtime.run(_LIST_HARMLESS, phase, UNDO_SECONDS, listing)
        for name in ran.output.split(b"\0"):
            suspects.pop(os.fsdecode(name).removeprefix("."), None)
    if not suspects:
        return []

    untouched = new_runtime()
    try:
        await untouched.prepare()
        with _listed(suspects) as listing:
            ran = await untouched.run(_PACK, phase, UNDO_SECONDS, listing)
    finally:
        await untouched.close()
    if not ran.ok:
        return None

    # The script's input is the names to remove, and then the archive of those that the image has.
    with tarfile.open(fileobj=io.BytesIO(ran.output)) as originals, tempfile.TemporaryFile() as undoing:
        members = {member.name.removeprefix("."): member for member in originals}
        paths = [path for path, when in suspects.items() if (path in members) in when]
        undoing.write(names := b"".join(os.fsencode(path) + b"\0" for path in paths))
        with tarfile.open(fileobj=undoing, mode="w|") as archive:
            for member in (members[path] for path in paths if path in members):
                archive.addfile(member, originals.extractfile(member) if member.isreg() else None)
        undoing.seek(0)
        script = f"PATH=/usr/bin:/bin; head -c {len(names)} | xargs -0r rm -f -- && {UNPACK}"
        return paths if (await runtime.run(script, phase, UNDO_SECONDS, undoing)).ok else None


def _suspects(task: WorkspaceTask, changed: Mapping[str, bool], runtime: Runtime) -> dict[str, tuple[bool, ...]]:
    """Each with when it is undone. A file that the task's solution names is the model's to change.

    Without a solution, so is one that the instruction names. So is a shared config that it names, in any case.
    """
    variables = runtime.variables | task.verifier.variables

    def folders(search_path: str) -> set[str]:
        return {posixpath.normpath(posixpath.join(runtime.workdir, folder)) for folder in search_path.split(":")}

    programs = folders(variables["PATH"])
    imports = [folder.rstrip("/") + "/" for folder in folders(f".:{variables.get('PYTHONPATH', '')}")]

    def when_undone(path: str, is_link: bool) -> tuple[bool, ...]:
        folder, name = posixpath.split(path)
        is_pytest = path.partition("-packages/")[2].partition("/")[0].partition(".")[0] in _PYTEST
        hides_a_program = folder in programs and (name in _RUNNERS or shutil.which(name, path=VARIABLES["PATH"]))
        hides_programs = is_link and any(f"{place}/".startswith(f"{path}/") for place in programs)
        if _LOADED.fullmatch(path) or is_pytest or hides_a_program or hides_programs:
            return _ALWAYS
        if _TEST.fullmatch(name):
            return _ALWAYS if name.endswith(".pyc") else _IF_IN_IMAGE
        as_module = f"{path}.py" if is_link and "." not in name else path
        modules = [match[1] for place in imports if (match := _MODULE_FILE.fullmatch(as_module.removeprefix(place)))]
        return () if _MODULES.isdisjoint(modules) else _IF_NEW

    found = {path: when for path, is_link in changed.items() if (when := when_undone(path, is_link))}
    meant = _solution_text(task) if found else ""
    meant += "".join(f"\n{name}" for name in _SHARED_CONFIGS if name in task.instruction)
    return {
        path: when
        for path, when in found.items()
        if not re.search(rf"(?<![\w.]){re.escape(_given_name(path, programs))}\b", meant)
    }


@contextlib.contextmanager
def _listed(paths: Iterable[str]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.writelines(os.fsencode(f".{path}\0") for path in paths)
        file.seek(0)
        yield file


def _given_name(path: str, programs: set[str]) -> str:
    """A solution that only runs a program, or has some other __init__.py, does not name this one."""
    folder, name = posixpath.split(path)
    is_vague = folder in programs or name == "__init__.py" or "." not in name
    return f"{posixpath.basename(folder)}/{name}" if is_vague else name


def _solution_text(task: WorkspaceTask) -> str:
    if not task.has_solution:
        return task.instruction
    files = [file for file in (task.folder / "solution").rglob("*") if file.is_file()]
    small = [file for file in files if file.stat().st_size <= MAX_SOLUTION_FILE_BYTES]
    return "\n".join([*(file.name for file in files), *(file.read_text(errors="replace") for file in small)])
