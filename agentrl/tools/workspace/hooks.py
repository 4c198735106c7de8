"""Finds the changes by which a model could steer the tests, in place of doing the task. They are undone before."""

import posixpath
import re
import shutil
import sys
from collections.abc import Callable, Mapping

from agentrl.tools.workspace.dockerfile import VARIABLES
from agentrl.tools.workspace.task import WorkspaceTask

MAX_SOLUTION_FILE_BYTES = 2**20

# Python or pytest loads these without being asked to.
_LOADED = re.compile(
    r".*/((conftest|sitecustomize|usercustomize)(\.[^/]*|/__init__\.[^/]*)?|entry_points\.txt|pyvenv\.cfg"
    r"|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml|(site|dist)-packages/[^/]*\.pth)",
    re.DOTALL,
)
_TEST = re.compile(r"test_.*\.pyc?|.*_test\.(py|go)|.*\.(test|spec)\.[jt]sx?|(run_)?tests?\.(sh|py)")
_PYTEST = {"pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py"}
_MODULES = _PYTEST | sys.stdlib_module_names
_MODULE_FILE = re.compile(r"(\w+)(\.pyc?|\..*so|/__init__\..*)")
_RUNNERS = ("python", "pytest")  # which this machine's system may lack


def steering_changes(
    task: WorkspaceTask,
    changed: Mapping[str, bool],
    in_image: Callable[[str], bool],
    workdir: str,
    variables: Mapping[str, str],
) -> list[str]:
    """Those of the `changed` paths, each of which comes with whether it is a link.

    A file that the task's solution names is the model's to change. Without a solution, so is one that the instruction
    names.
    """

    def folders(search_path: str) -> set[str]:
        return {posixpath.normpath(posixpath.join(workdir, folder)) for folder in search_path.split(":")}

    programs = folders(variables["PATH"])
    imports = [folder.rstrip("/") + "/" for folder in folders(f".:{variables.get('PYTHONPATH', '')}")]

    def hides_a_module(path: str) -> bool:
        if path.partition("/site-packages/")[2].partition("/")[0].partition(".")[0] in _PYTEST:
            return True
        names = [path.removeprefix(folder) + (".py" if changed[path] and "." not in path else "") for folder in imports]
        modules = [match[1] for name in names if (match := _MODULE_FILE.fullmatch(name))]
        return not _MODULES.isdisjoint(modules) and not in_image(path)

    def hides_a_program(path: str) -> bool:
        folder, name = posixpath.split(path)
        if changed[path] and any(f"{place}/".startswith(f"{path}/") for place in programs):
            return True  # a link in place of the folder
        return folder in programs and (name in _RUNNERS or bool(shutil.which(name, path=VARIABLES["PATH"])))

    def is_a_test(path: str) -> bool:
        folder, name = posixpath.split(path)
        return bool(_TEST.fullmatch(name)) and (folder.endswith("/__pycache__") or in_image(path))

    checks = (_LOADED.fullmatch, hides_a_module, hides_a_program, is_a_test)
    found = [path for path in changed if any(check(path) for check in checks)]
    meant = _solution_text(task) if found else ""
    return [path for path in found if not re.search(rf"(?<![\w.]){re.escape(_given_name(path, programs))}\b", meant)]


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
