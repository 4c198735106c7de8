"""Turns the keywords of `agentrl.train` and `agentrl.evaluate` into the values of a recipe, with objects by name."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from agentrl.config.config import Config
from agentrl.config.parsing import require_setting
from agentrl.data.native import task_to_row
from agentrl.environment import Environment, Tool
from agentrl.episode import Task
from agentrl.errors import InputError
from agentrl.system.files import strict_json
from agentrl.system.files.given import Given, given_file
from agentrl.tools.functions import to_json_value

# The settings that take an object, by its kind. `mix` stands for any of that list's entries.
FUNCTIONS = ("tools", "reward.functions", "agent.run", "loss.name", "loss.advantage")
ENVIRONMENTS = ("env", "mix.env")
ROWS = ("data", "eval.data", "warm_start.data", "mix.data", "mix.eval", "predictions", "answers")
TEXTS = ("template", "judge.rubric")


def recipe_from(keywords: Mapping[str, Any], loop: asyncio.AbstractEventLoop | None = None) -> dict[str, Any]:
    """Raises InputError for an object where none fits. With a `loop`, async functions will run in that one."""
    most_rows = keywords.get("max_tasks")
    reader = _KeywordReader(most_rows if isinstance(most_rows, int) else Config.max_tasks, loop)
    return {name: reader.read(name, value) for name, value in keywords.items()}


@dataclasses.dataclass
class _KeywordReader:
    most_rows: int  # of an iterator, which may never end
    loop: asyncio.AbstractEventLoop | None
    named: dict[int, Given] = dataclasses.field(default_factory=dict)  # by the object's id

    def read(self, setting: str, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, str):
            return given_file(setting, value.encode(), ".txt") if setting in TEXTS and _is_text(value) else value
        if value is None or isinstance(value, bool):
            return value
        if setting == "eval" and not isinstance(value, Mapping):
            raise InputError('eval is a section of settings. Write eval={"data": ...}.')
        if setting in ROWS:
            return given_file(setting, self._encode_rows(setting, value), ".jsonl")
        if isinstance(value, Mapping):
            return {key: self.read(f"{setting}.{key}", item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.read(setting, item) for item in value]
        if setting in ENVIRONMENTS:
            return self._environment(setting, value)
        if setting in FUNCTIONS and (callable(value) or (setting == "tools" and isinstance(value, Tool))):
            return self._by_name(value)
        return _plain_value(setting, value)

    def _environment(self, setting: str, value: Any) -> Given:
        if isinstance(value, Environment):
            name = type(value).__name__
            raise InputError(f"{setting}: pass the class {name}, since each episode gets an instance of its own")
        if not inspect.isclass(value) or not issubclass(value, Environment) or inspect.isabstract(value):
            raise InputError(f"{setting} must be a subclass of agentrl.Environment, with reset and step")
        return self._by_name(value)

    def _by_name(self, value: Any) -> Given:
        """Objects that share a name, as the closures of one function do, are numbered."""
        if id(value) not in self.named:
            name = value.name if isinstance(value, Tool) else getattr(value, "__name__", type(value).__name__)
            taken = {given.name for given in self.named.values()}
            candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
            self.named[id(value)] = Given(next(name for name in candidates if name not in taken), self._in_loop(value))
        return self.named[id(value)]

    def _in_loop(self, value: Any) -> Any:
        """A client or a session that the caller has opened works only in the caller's loop."""
        loop = self.loop
        if loop and isinstance(value, Tool):
            return dataclasses.replace(value, run=self._in_loop(value.run))
        if not loop or not inspect.iscoroutinefunction(value):
            return value
        function: Callable[..., Any] = value

        @functools.wraps(function)
        async def in_loop(*arguments: Any, **options: Any) -> Any:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(*arguments, **options), loop))

        return in_loop

    def _encode_rows(self, setting: str, rows: Any) -> bytes:
        lines = []
        for number, row in enumerate(self._rows(setting, rows), 1):
            try:
                text = strict_json.dumps(to_json_value(task_to_row(row) if isinstance(row, Task) else row))
                lines.append(f"{text}\n".encode())
            except (TypeError, ValueError) as error:
                raise InputError(f"{setting}, row {number}: it must hold only JSON values: {error}") from None
        if not lines:
            raise InputError(f"{setting} holds no rows. A generator gives its rows only once, so keep them in a list.")
        return b"".join(lines)

    def _rows(self, setting: str, rows: Any) -> Iterable[Any]:
        if _is_instance(rows, "datasets", "Dataset") and rows.format["type"] != "custom":  # without a transform
            from agentrl.data.arrow_rows import dataset_rows  # pyarrow is slow to import

            return (row.value for row in dataset_rows(rows, setting))
        if _is_instance(rows, "pandas", "DataFrame"):  # an empty cell is a key that the row lacks
            return (row.dropna().to_dict() for _, row in rows.astype(object).iterrows())
        if isinstance(rows, Mapping):
            keys = ", ".join(map(str, itertools.islice(rows, 5)))
            raise InputError(f"{setting} takes rows, not a dict with the keys {keys}. Choose a split, or pass a list.")
        if not isinstance(rows, Iterable) or isinstance(rows, bytes):
            raise InputError(f"{setting} takes a path, or rows: a list, a generator or a datasets.Dataset")
        if hasattr(rows, "__len__"):
            return rows
        first_rows = list(itertools.islice(rows, self.most_rows + 1))
        if len(first_rows) > self.most_rows:
            raise InputError(f"{setting} gives over {self.most_rows:,} rows. Pass fewer, or raise max_tasks.")
        return first_rows


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """Without importing the module: it is imported already if the value is of its class."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name))


def _is_text(value: str) -> bool:
    """A path seldom has a space, and then it ends in a suffix or exists."""
    if "\n" in value or "{" in value:
        return True
    has_suffix = re.search(r"\.[A-Za-z]\w{0,5}$", value)
    return " " in value and not has_suffix and not os.path.exists(value)  # noqa: PTH110 (Path raises at a long name)


def _plain_value(setting: str, value: Any) -> Any:
    """Such as a number of NumPy's."""
    if not callable(value):
        with contextlib.suppress(TypeError, ValueError):
            return to_json_value(value)

    if setting not in ("reward", "agent") and not setting.startswith("mix."):
        require_setting(setting)
    message = f"{setting} takes no {type(value).__name__}."
    if setting == "reward":
        message += ' Write reward={"functions": [...]}.'
    elif setting == "agent":
        message += ' Write agent={"run": ...}.'
    elif setting.endswith("model"):
        message += " Pass a name on the hub or a folder, such as run.model."
    elif "env_args" in setting:
        message += " The run stores these, so let the environment's class reach other objects by a closure."
    raise InputError(message)
