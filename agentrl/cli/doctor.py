"""agentrl doctor: says what this machine lacks for a run."""

import argparse
import dataclasses
import textwrap
from collections.abc import Sequence

from agentrl.config.parsing import parse_config
from agentrl.errors import RunError
from agentrl.runs.inputs import with_full_paths
from agentrl.runs.monitor.safe_text import printable
from agentrl.system.files import strict_json
from agentrl.training.setup.checks.packages import SUPPORTED, check_packages
from agentrl.training.setup.checks.result import Check

INDENT = " " * 20


def run(flags: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="agentrl doctor",
        description="Say what this machine lacks for a run, and how to mend it. Exit 1 if the run can't start.",
        epilog="Describe the run as for agentrl train: with --config RECIPE and any other setting.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options, setting_flags = parser.parse_known_args(flags)
    config = with_full_paths(parse_config(setting_flags, parser.prog))

    checks = list(check_packages(config))
    can_import_the_rest = not any(check.status == "fail" and check.name in SUPPORTED for check in checks)
    if can_import_the_rest:
        from agentrl.training.setup.checks.run import all_checks

        checks = all_checks(config)

    failed = [check.name for check in checks if check.status == "fail"]
    if options.json:
        print(strict_json.dumps({"ok": not failed, "checks": [dataclasses.asdict(check) for check in checks]}))
    else:
        print(printable("\n".join(map(_format, checks))))
    if failed:
        raise RunError(f"this run can't start. See: {', '.join(failed)}.")


def _format(check: Check) -> str:
    text = f"{check.detail}\nTo mend it: {check.fix}" if check.fix else check.detail
    return f"{check.status:<6}{check.name:<14}{textwrap.indent(text, INDENT).lstrip()}"
