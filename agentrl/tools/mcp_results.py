"""What the model sees of an MCP tool's result."""

import contextlib
import json
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from agentrl.system.files import strict_json

_JSON_START = re.compile(r"[{\[]")
MAX_JSON_STARTS = 20  # that are tried in a text, since each try may read all of it


def observation(result: Any) -> Any:
    """Its texts, and its structured data unless they hold that already. A part such as an image stands as [image]."""
    texts = [_describe_part(part) for part in result.content]
    data = result.structured_content
    if not texts and not result.is_error:
        return data

    if data not in (None, {}) and not _texts_hold(texts, data):
        in_data = set(_all_values(data))
        texts = [text for text in texts if not _readings(text) & in_data]
        texts.append(json.dumps(data, ensure_ascii=False))
    if result.is_error:
        raise RuntimeError("\n".join(texts))
    return "\n".join(texts)


def _describe_part(part: Any) -> str:
    if part.type == "text":
        return part.text
    if part.type == "resource_link":
        return f"[resource_link: {part.uri}]"
    if part.type == "resource":
        text = getattr(part.resource, "text", None)
        return f"[resource: {part.resource.uri}]" if text is None else text
    return f"[{part.type}]"


def _texts_hold(texts: Sequence[str], data: Any) -> bool:
    """Servers wrap a plain value in an object, as in {"result": 5}, and may write a list as one text for each item."""
    value = next(iter(data.values())) if isinstance(data, dict) and len(data) == 1 else data
    if isinstance(value, list) and len(value) == len(texts):
        pairs = zip(value, texts, strict=True)
        if all(strict_json.frozen(item) in _readings(text) for item, text in pairs):
            return True

    forms = {strict_json.frozen(data), strict_json.frozen(value)}
    return any(forms & {*_readings(text), *_embedded_json(text)} for text in texts)


def _readings(text: str) -> set[Hashable]:
    """The values for which a whole text may stand: the string, and what it spells in JSON."""
    readings = {strict_json.frozen(text)}
    with contextlib.suppress(ValueError):
        readings.add(strict_json.frozen(strict_json.loads(text)))
    return readings


def _embedded_json(text: str) -> Iterator[Hashable]:
    """The objects and lists that stand in a text, as after "Found:" or in a code block."""
    position = 0
    for _ in range(MAX_JSON_STARTS):
        start = _JSON_START.search(text, position)
        if not start:
            return
        try:
            value, position = strict_json.read_at(text, start.start())
            yield strict_json.frozen(value)
        except ValueError:
            position = start.end()


def _all_values(data: Any) -> Iterator[Hashable]:
    yield strict_json.frozen(data)
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _all_values(item)
