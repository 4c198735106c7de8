"""The values in a tool's result, and how a request can point to each."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from agentrl.episode import Json
from agentrl.system.files import strict_json
from agentrl.task_writer.words import HANDLES, Scalar, Words, kind_of, spelled, split_name, subject_of
from agentrl.tools.results import reported_error

MAX_VALUE_CHARS = 80
MAX_BARE_WORDS = 4  # of a line without a key. More are prose.

_CUT = re.compile(r"\n\[cut: \d+ more characters\]\Z")
_PAIR = re.compile(r'(?:^[-*\s]*|[,;|]\s+)"?([^\W\d][\w ]{0,30})"?(?::\s+|=)')
_FAILURE = re.compile(
    r"\W*(error|failed|invalid|unknown|sorry|cannot|could not|no \w+)\b|.{0,80}\b(not found|does not exist)\b",
    re.IGNORECASE,
)
_WRAPPERS = {(word,) for word in ("result", "data", "item", "value", "record", "row", "match", "entry", "output")}


@dataclass(frozen=True)
class Fact:
    """One value, such as the due date of the loan whose title is Emma."""

    owner: Words  # loan
    key: Words  # due date. Empty if the value is the whole result, or an item of a list.
    value: Scalar
    selector: "Fact | None" = None  # the title, which tells this loan from the others in its list
    is_unique: bool = True  # whether owner, key and selector lead to it alone

    @property
    def name(self) -> Words:
        """What a parameter that takes it is likely to be called."""
        key = kind_of(" ".join(self.key))
        return self.owner + key if not key or (len(key) == 1 and key[0] in HANDLES) else key

    @property
    def is_id(self) -> bool:
        return self.name[-1] in ("id", "uuid")


def has_failed(result: str) -> bool:
    """Whether a result is an error, or holds nothing. Many tools report an error in words."""
    if reported_error(result) or (not result.lstrip().startswith(("{", "[")) and _FAILURE.match(result)):
        return True
    value = _parse(result)
    if not isinstance(value, dict):
        return False
    is_refusal = False in (value.get("success"), value.get("ok")) or value.get("status") == "error"
    return bool(value.get("error")) or is_refusal


def is_empty(result: str) -> bool:
    return _parse(result) in (None, "", [], {})


def read_facts(tool: str, result: str) -> list[Fact]:
    """From JSON, from lines of `key: value`, or from a bare value. Prose has none."""
    whole = _CUT.sub("", result)
    facts = list(_walk(_parse(whole), subject_of(tool), (), None, is_unique=whole == result))
    places = Counter((fact.owner, fact.key, fact.selector) for fact in facts)
    return [
        fact if places[fact.owner, fact.key, fact.selector] == 1 else replace(fact, is_unique=False) for fact in facts
    ]


def _parse(text: str) -> Any:
    """An MCP server writes a list as one text for each item."""
    values = []
    rest = text.strip()
    with contextlib.suppress(ValueError):
        while rest:
            value, end = strict_json.read_at(rest, 0)
            if rest[end : end + 1] not in ("", "\n"):
                break
            values.append(value)
            rest = rest[end:].lstrip()
    if rest:
        values = _parse_lines(text.strip().splitlines())
    return values[0] if len(values) == 1 else values


def _parse_lines(lines: Sequence[str]) -> list[Any]:
    """A key that comes again begins the next record."""
    records: list[Json] = []
    bare = []
    for line in lines:
        before, *pairs = _PAIR.split(line)
        if not pairs:
            bare.append(before.strip("-* "))
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            if not records or key in records[-1]:
                records.append({})
            records[-1][key] = value.strip(' ",')
    return records or bare


def _walk(value: Any, owner: Words, key: Words, selector: Fact | None, is_unique: bool) -> Iterator[Fact]:
    is_wrapper = not key or kind_of(" ".join(key)) in _WRAPPERS
    inner_owner = owner if is_wrapper else kind_of(" ".join(key))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _walk(item, inner_owner, split_name(name), selector, is_unique)
    elif isinstance(value, list):
        telling_key = _telling_key(value) if len(value) > 1 and not selector else None
        for item in value:
            if telling_key:
                own = Fact(inner_owner, split_name(telling_key), item[telling_key])
                yield from _walk(item, inner_owner, (), own, is_unique)
            else:
                yield from _walk(item, inner_owner, (), selector, is_unique and len(value) == 1)
    elif _is_short(value) and (key or len(spelled(value).split()) <= MAX_BARE_WORDS):
        is_selector = selector is not None and (selector.key, selector.value) == (key, value)
        yield Fact(owner, key, value, selector, is_unique and not is_selector)


def _telling_key(records: Sequence[Any]) -> str | None:
    """A key whose values tell the records apart. People go by names, and only failing that by ids."""
    if not all(isinstance(record, dict) for record in records):
        return None

    def tells_apart(key: str) -> bool:
        values = [record.get(key) for record in records]
        is_handle = bool(HANDLES.intersection(split_name(key)))
        are_fit = all(_is_short(value) and (is_handle or isinstance(value, str)) for value in values)
        return are_fit and len({spelled(value).casefold() for value in values}) == len(values)

    def rank(key: str) -> tuple[bool, bool]:
        words = set(split_name(key))
        return not words & {"name", "title"}, bool(words & HANDLES)

    return min(filter(tells_apart, records[0]), key=rank, default=None)


def _is_short(value: Any) -> bool:
    return (
        value is not None and not isinstance(value, dict | list) and 0 < len(spelled(value).strip()) <= MAX_VALUE_CHARS
    )
