"""The settings of a stored run, in today's terms, so that it goes on as it began."""

from collections.abc import Mapping
from typing import Any

# What the environment `tools` paid, until its reward followed success.
MINIMIND_TERMS = ["format", "repetition", "unfinished", "calls", "match", "answer", "length", "thinking"]


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Takes and gives values by dotted name. A config.yaml lists every setting, so one that it lacks dates it."""
    values = dict(stored)
    if "optim.target_kl" in values:
        return values

    loss = values.get("loss.name", "cispo")
    if loss == "cispo" and not values.get("loss.advantage"):
        values["loss.advantage"] = "group"
    if values.get("loss.advantage") == "best" and not values.get("curriculum.max_group"):
        values["curriculum.max_group"] = values["group"]
    values |= {"curriculum.search": 0, "curriculum.row_hints": False}

    if values.get("mix"):
        values["mix"] = [
            {**entry, "terms": MINIMIND_TERMS} if entry["env"] == "tools" else entry for entry in values["mix"]
        ]
    elif values.get("env") == "tools":
        values["reward.terms"] = MINIMIND_TERMS
    return values
