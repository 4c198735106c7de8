"""The report as text."""

from collections.abc import Sequence

from agentrl.episode import Json

MOST_TOOLS = 15


def _share(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def _interval(bounds: Sequence[float] | None, form: str = ".3f") -> str:
    return f"{bounds[0]:{form}} to {bounds[1]:{form}}" if bounds else ""


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell!s:{'>' if index else '<'}{widths[index]}}" for index, cell in enumerate(row)) for row in rows
    )
    return [*map(str.rstrip, lines), ""]


def _compared(c: Json) -> list[object]:
    change = _share(c["difference"], "+.3f"), _interval(c["interval"], "+.3f")
    return [_share(c["this"]), _share(c["other"]), *change, c["better"], c["worse"], _share(c["p_value"], ".2g")]


def as_text(report: Json) -> str:
    counts = {name: count for name, count in report["counts"].items() if name != "pass@1" or "pass@2" in report}
    rows = [[name, _share(report[name]), _interval(report["intervals"][name]), n] for name, n in counts.items()]
    rows += [
        [name, round(report[name], 3), "", ""]
        for name in ("reward", "dropped", "missing")
        if report.get(name) or (name == "reward" and report[name] == 0)
    ]
    lines = _table([[f"{report['rows']} rows", "mean", "95% interval", "rows"], *rows])
    if tools := report["tools"]:
        rates = ("answer_accuracy", "name_accuracy", "call_accuracy")
        shown = list(tools.items())[:MOST_TOOLS]
        rows = [[name, t["rows"], *(_share(t[rate]) for rate in rates), _interval(t["interval"])] for name, t in shown]
        lines += _table([["tool", "rows", "answer", "name", "call", "95% interval"], *rows])
        if len(tools) > MOST_TOOLS:
            lines[-1:] = [f"and {len(tools) - MOST_TOOLS} more tools, which --json lists", ""]
    if report["mistakes"]:
        lines += _table([["commonest mistakes", "times"], *(entry.values() for entry in report["mistakes"])])
    if against := report.get("against"):
        rows = [[name, *_compared(figures)] for name, figures in against.items()]
        lines += _table([["paired", "this", "other", "difference", "95% interval", "better", "worse", "p"], *rows])
    return "\n".join(lines).rstrip()
