"""Reads a Dockerfile as the steps that the `local` runtime follows, and refuses what that can't do."""

import fnmatch
import json
import posixpath
import re
import shlex
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from agentrl.errors import InputError
from agentrl.system.files.reading import read_text
from agentrl.tools.workspace.archives import UNPACK, Entry, tree

VARIABLES = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "LANG": "C.UTF-8"}

# Harbor replaces CMD by a command that only waits.
_WITHOUT_EFFECT = ("CMD", "LABEL", "EXPOSE", "MAINTAINER", "STOPSIGNAL", "VOLUME", "HEALTHCHECK")
_PYTHON_BIN = "/opt/python/bin"
_VARIABLE = re.compile(r"\\\$|'[^']*'|\$(\w+)|\$\{(\w+)(?::([-+])([^}]*))?\}")
_HEREDOC = re.compile(r"""(?<![<\w])<<(?!<)-?(["']?)([A-Za-z_]\w*)\1""")


@dataclass(frozen=True)
class BuildStep:
    """A command that changes the image. It gets an archive of `files` on stdin."""

    where: str  # the file and the line
    script: str
    variables: dict[str, str]
    files: list[Entry]


@dataclass
class Dockerfile:
    """What it builds, and the state in which it leaves the image."""

    base: str = ""
    workdir: str = "/"
    variables: dict[str, str] = field(default_factory=VARIABLES.copy)
    steps: list[BuildStep] = field(default_factory=list)
    _arguments: dict[str, str] = field(default_factory=dict)
    _shell: list[str] = field(default_factory=lambda: ["/bin/sh", "-c"])

    def follow(self, name: str, text: str, where: str, context: Path) -> None:
        """Takes in one instruction. Raises ValueError."""
        script = ""
        files: list[Entry] = []
        if name == "FROM":
            if self.base:
                raise ValueError("it builds in several stages")
            self.base = next((word for word in self._words(text) if not word.startswith("--")), "")
            if re.match(r"(.*/)?python\b", self.base):  # its programs call `python`, which Debian's system lacks
                script = f"mkdir -p {_PYTHON_BIN} && ln -s /usr/bin/python3 {_PYTHON_BIN}/python"
                self.variables["PATH"] += f":{_PYTHON_BIN}"
        elif name == "ARG":
            for key, equals, value in (word.partition("=") for word in self._words(text)):
                self._arguments |= {key: value} if equals else {}
        elif name == "ENV":
            words = self._words(text)
            pairs = [word.partition("=")[::2] for word in words]
            self.variables.update(pairs if "=" in words[0] else [(words[0], " ".join(words[1:]))])
        elif name == "WORKDIR":
            self.workdir = self._absolute(" ".join(self._words(text)))
            script = f"mkdir -p {shlex.quote(self.workdir)}"
        elif name in ("COPY", "ADD"):
            script, files = self._copy(text, context, unpacks=name == "ADD")
        elif name == "RUN":
            script = self._run(text)
        elif name == "SHELL":
            self._shell = _json_form(text) or self._shell
        elif name not in _WITHOUT_EFFECT and (name, text) not in (("USER", "root"), ("USER", "0")):
            raise ValueError(f"it can't follow {name}")
        if script:
            self.steps.append(BuildStep(where, script, self._arguments | self.variables, files))

    def _run(self, text: str) -> str:
        if text.startswith("--"):
            raise ValueError(f"it can't follow RUN {text.split()[0]}")
        first_line, _, rest = text.partition("\n")
        if _HEREDOC.fullmatch(first_line):  # the document is the script
            text = rest.rpartition("\n")[0]
            if text.startswith("#!"):
                raise ValueError("it can't follow a RUN with an interpreter of its own")
        return f"cd {shlex.quote(self.workdir)} && {shlex.join(_json_form(text) or [*self._shell, text])}"

    def _copy(self, text: str, context: Path, unpacks: bool) -> tuple[str, list[Entry]]:
        if "\n" in text:
            raise ValueError("it can't copy from a here-document")
        mode = None
        while text.startswith("--"):
            flag, _, text = text.partition(" ")
            text = text.strip()
            if flag.startswith("--chmod="):
                mode = flag.removeprefix("--chmod=")
            elif not flag.startswith(("--chown=", "--link")):  # a workspace has one user
                raise ValueError(f"it can't follow COPY {flag}")

        *patterns, given_target = _json_form(text) or self._words(text)
        if not patterns:
            raise ValueError("COPY needs a source and a target")
        sources = [source for pattern in patterns for source in _sources(context, pattern)]
        target = self._absolute(given_target)
        is_folder = len(sources) > 1 or posixpath.basename(given_target) in ("", ".", "..")

        script = f"{UNPACK} || exit"
        files: list[Entry] = []
        for source in sources:
            if source.is_dir():
                script = f"mkdir -p {shlex.quote(target)} && {script}"
                files += list(tree(source.resolve(), target))[1:]
            elif unpacks and tarfile.is_tarfile(source):
                raise ValueError("it can't unpack an archive with ADD")
            elif is_folder:
                files.append((source.resolve(), posixpath.join(target, source.name)))
            else:  # whether the target is a folder shows only in the image
                files.append((source.resolve(), f"/.copied/{source.name}"))
                script += f"; mkdir -p {shlex.quote(posixpath.dirname(target))}"
                script += f" && {shlex.join(['mv', files[0][1], target])} && rmdir /.copied"

        ignored = _ignore_rules(context)
        files = [entry for entry in files if not _is_ignored(entry[0].relative_to(context), ignored)]
        if mode:
            script = script.replace("|| exit", f"-v | tr '\\n' '\\0' | (cd / && xargs -0r chmod {shlex.quote(mode)})")
            script = f"set -eo pipefail; {script}"
        return script, files

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.workdir, path))

    def _words(self, text: str) -> list[str]:
        """As a shell would split them, with variables filled in."""

        def fill_in(match: re.Match[str]) -> str:
            if not match[1] and not match[2]:
                return match[0]
            value = (self._arguments | self.variables).get(match[1] or match[2], "")
            if match[3]:
                value = (value or match[4]) if match[3] == "-" else (value and match[4])
            return value.replace(" ", "\0")  # a value is not split

        words = [word.replace("\0", " ") for word in shlex.split(_VARIABLE.sub(fill_in, text))]
        if not words:
            raise ValueError("the instruction is empty")
        return words


def read_dockerfile(file: Path) -> Dockerfile:
    """Raises InputError, which names the line."""
    dockerfile = Dockerfile()
    for line, name, text in _instructions(read_text(file)):
        try:
            dockerfile.follow(name, text, f"{file}:{line}", file.parent.resolve())
        except (ValueError, OSError) as error:
            raise InputError(f"{file}:{line}: {error}") from None
    return dockerfile


def _instructions(text: str) -> Iterator[tuple[int, str, str]]:
    """The first line, the name and the rest of each."""
    lines = enumerate(text.split("\n"), 1)
    meant = ((number, line.rstrip()) for number, line in lines if line.strip() and not line.lstrip().startswith("#"))
    for number, line in meant:
        while line.endswith("\\"):
            line = line[:-1] + next(meant, (0, ""))[1]
        for _, end in _HEREDOC.findall(line):
            for _, body in lines:
                line += f"\n{body}"
                if body.strip() == end:
                    break
        name, rest = [*line.split(None, 1), "", ""][:2]
        yield number, name.upper(), rest


def _json_form(text: str) -> list[str] | None:
    try:
        words = json.loads(text)
    except ValueError:
        return None
    return [str(word) for word in words] if isinstance(words, list) else None


def _sources(context: Path, pattern: str) -> list[Path]:
    """Nothing outside environment/ can be copied, so that neither the tests nor the user's files get in."""
    relative = posixpath.normpath(pattern.lstrip("/") or ".")
    found = [context] if relative == "." else sorted(context.glob(relative))
    if not found or not all(path.exists() and path.resolve().is_relative_to(context) for path in found):
        raise ValueError(f"there is no {pattern} in {context}")
    return found


def _ignore_rules(context: Path) -> list[str]:
    file = context / ".dockerignore"
    lines = map(str.strip, read_text(file).split("\n")) if file.is_file() else ()
    return [line for line in lines if line and not line.startswith("#")]


def _is_ignored(path: Path, rules: list[str]) -> bool:
    """The last rule that matches the path or one of its folders decides."""
    for rule in reversed(rules):
        if _matches(posixpath.normpath(rule.lstrip("!/")).split("/"), path.parts):
            return not rule.startswith("!")
    return False


def _matches(pattern: list[str], parts: tuple[str, ...]) -> bool:
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or _matches(pattern, parts[1:])
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])
