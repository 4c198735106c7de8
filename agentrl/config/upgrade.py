"""The settings of a stored run, in today's terms, so that it goes on as it began."""

from collections.abc import Mapping
from typing import Any

# What the environment `tools` paid, until its reward followed success.
MINIMIND_TERMS = ["format", "repetition", "unfinished", "calls", "match", "answer", "length", "thinking"]

# What has taken the place of each setting that was merged into another.
MERGED = {
    **{f"parallel.offload_{part}": f"--compute.offload {part}" for part in ("parameters", "optimizer", "reference")},
    "reward.offload": "--compute.offload reward_model",
    **{f"{model}.{name}": f"--api.{name}" for model in ("judge", "user", "teacher") for name in ("retries", "timeout")},
}


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Takes and gives values by dotted name. A config.yaml lists every setting, so one that it lacks dates it."""
    values = dict(stored)
    if "compute.offload" not in values:
        _merge_settings(values)
    if "optim.target_kl" not in values:
        _keep_objective(values)
    if "tool.mcp_shared" not in values and values.get("tools"):
        values |= {"tool.mcp_shared": True, "tool.mcp_instructions": False}
    values.setdefault("loss.respell", False)
    return values


def _merge_settings(values: dict[str, Any]) -> None:
    offloaded = {
        part: values.pop(f"parallel.offload_{part}", False) for part in ("parameters", "optimizer", "reference")
    }
    offloaded["reward_model"] = values.pop("reward.offload", False)
    values["compute.offload"] = [part for part, is_offloaded in offloaded.items() if is_offloaded]

    for name in ("retries", "timeout"):  # the most patient of the APIs that the run uses
        by_section = {section: values.pop(f"{section}.{name}", None) for section in ("judge", "user", "teacher")}
        in_use = [value for section, value in by_section.items() if values.get(f"{section}.url")]
        if in_use:
            values[f"api.{name}"] = max(in_use)

    for name in ("debug_every", "sandbox.output_bytes"):
        values.pop(name, None)


def _keep_objective(values: dict[str, Any]) -> None:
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
