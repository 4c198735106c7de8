"""agentrl train"""

from collections.abc import Sequence

from agentrl.config.parsing import parse_run
from agentrl.model.distributed.ray.rank import reporting_errors
from agentrl.report.stored_run import Run
from agentrl.runs.monitor.safe_text import printable
from agentrl.training.dry_run import dry_run
from agentrl.training.on_ray import train_on_ray
from agentrl.training.run import run_training


def run(flags: Sequence[str]) -> None:
    with reporting_errors():
        config = parse_run(flags)
        if config.dry_run:
            print(printable(dry_run(config)))
        elif config.parallel.launcher == "ray":
            train_on_ray(config)
        elif (place := run_training(config)).ranks.is_lead:
            print(Run(place.path))
