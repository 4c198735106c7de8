"""Puts a page together from assets/: one HTML text that loads nothing else.

All data goes in as JSON, and reaches the page only as text.
"""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.report.trees import viewers
from agentrl.system.files.atomic import atomic

ASSETS = Path(__file__).with_name("assets")
SHARED_SCRIPTS = ("dom", "place", "address", "source", "linked", "charts", "conversation", "score", "side_by_side")
RUN_SCRIPTS = ("controls", "table", "progress", "held_out", "curves", "failures", "tree", "episode", "run")
SHARED_STYLES = ("page", "conversation", "live")


def run_page(data: Json | None) -> str:
    """The report on a run. Without `data`, the page asks the server that it came from."""
    script = _scripts([*SHARED_SCRIPTS, *RUN_SCRIPTS])
    style = _styles([*SHARED_STYLES, "run"])
    for viewer in viewers().values():
        style += _read(viewer.style)
        script += "{\n" + _read(viewer.script) + "}\n"  # a block, so that its names stay its own
    return _page("run.html", style, script, data)


def comparison_page(data: Json | None) -> str:
    script = _scripts([*SHARED_SCRIPTS, "comparison_tables", "comparison_curves", "tasks", "task_pair", "comparison"])
    return _page("comparison.html", _styles([*SHARED_STYLES, "comparison"]), script, data)


def require_html_target(target: Path) -> None:
    is_other_file = target.exists() and target.suffix not in (".html", ".htm")
    if target.is_dir() or is_other_file:
        raise InputError(f"--html would overwrite {target}, which is no HTML file")


def write_page(html: str, target: Path) -> None:
    with atomic(target) as partial:
        partial.write_text(html, encoding="utf-8", errors="replace")


def to_json(data: Json | None) -> str:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":"))


def _page(body: str, style: str, script: str, data: Json | None) -> str:
    policy = f"default-src 'none'; style-src 'sha256-{_digest(style)}'; script-src 'sha256-{_digest(script)}'"
    if data is None:
        policy += "; connect-src 'self'"
    return _read(ASSETS / "frame.html").format(
        POLICY=policy,
        STYLE=style,
        BODY=_read(ASSETS / body),
        DATA=to_json(data).replace("<", "\\u003c"),  # or a text could close the script element that holds the data
        SCRIPT=script,
    )


def _scripts(names: Sequence[str]) -> str:
    return '"use strict";\n' + "\n".join(_read(ASSETS / f"{name}.js") for name in names)


def _styles(names: Sequence[str]) -> str:
    return "\n".join(_read(ASSETS / f"{name}.css") for name in names)


def _read(path: Path) -> str:
    return path.read_text("utf-8")


def _digest(source: str) -> str:
    """The Content Security Policy allows only the style and the script that have these."""
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
