"""Lays out an evaluation report as plain-text tables."""

from collections.abc import Sequence

from agentrl.episode import Json

MAX_TOOLS = 15


def format_report(report: Json) -> str:
    """The text that `agentrl eval` prints, with a blank line between tables."""
    tables = [_metrics_table(report)]
    if report["tools"]:
        tables.append(_tools_table(report["tools"]))
    if report["mistakes"]:
        tables.append(_mistakes_table(report["mistakes"]))
    if report.get("against"):
        tables.append(_comparison_table(report["against"]))
    return "\n\n".join(tables)


def _metrics_table(report: Json) -> str:
    rows = []
    for name, count in report["counts"].items():
        if name == "pass@1" and "pass@2" not in report:
            continue  # with one sample a task, it only repeats the accuracy
        rows.append([name, format_number(report[name]), format_interval(report["intervals"][name]), count])

    if report["reward"] is not None:
        rows.append(["reward", round(report["reward"], 3), "", ""])
    for name in ("dropped", "missing"):
        if report.get(name):
            rows.append([name, report[name], "", ""])
    return format_table([f"{report['rows']} rows", "mean", "95% interval", "rows"], rows)


def _tools_table(tools: Json) -> str:
    rows = []
    for name, metrics in list(tools.items())[:MAX_TOOLS]:
        accuracies = [format_number(metrics[rate]) for rate in ("answer_accuracy", "name_accuracy", "call_accuracy")]
        rows.append([name, metrics["rows"], *accuracies, format_interval(metrics["interval"])])

    table = format_table(["tool", "rows", "answer", "name", "call", "95% interval"], rows)
    if len(tools) > MAX_TOOLS:
        table += f"\nand {len(tools) - MAX_TOOLS} more tools, which --json lists"
    return table


def _mistakes_table(mistakes: Sequence[Json]) -> str:
    rows = [[entry["mistake"], entry["count"]] for entry in mistakes]
    return format_table(["commonest mistakes", "times"], rows)


def _comparison_table(comparison: Json) -> str:
    rows = []
    for name, figures in comparison.items():
        row = [
            name,
            format_number(figures["this"]),
            format_number(figures["other"]),
            format_number(figures["difference"], "+.3f"),
            format_interval(figures["interval"], "+.3f"),
            figures["better"],
            figures["worse"],
            format_number(figures["p_value"], ".2g"),
        ]
        rows.append(row)
    return format_table(["paired", "this", "other", "difference", "95% interval", "better", "worse", "p"], rows)


def format_number(value: float | None, spec: str = ".3f") -> str:
    return "-" if value is None else format(value, spec)


def format_interval(bounds: Sequence[float] | None, spec: str = ".3f") -> str:
    if not bounds:
        return ""
    low, high = bounds
    return f"{low:{spec}} to {high:{spec}}"


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """The first column is aligned to the left, and the others to the right."""
    grid = [list(map(str, row)) for row in (header, *rows)]
    label_width, *widths = [max(map(len, column)) for column in zip(*grid, strict=True)]

    lines = []
    for label, *cells in grid:
        line = label.ljust(label_width)
        for cell, width in zip(cells, widths, strict=True):
            line += "  " + cell.rjust(width)
        lines.append(line.rstrip())
    return "\n".join(lines)
