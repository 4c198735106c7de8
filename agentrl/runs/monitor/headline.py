"""The few metrics of each phase that the terminal shows, and their number formats."""

from agentrl.episode import Json

_FORMATS = {
    "warm_start": {
        "loss": ".3f",
    },
    "train": {
        "reward": "+.2f",
        "success": ".2f",
        "episodes": "d",
        "hinted": ".2f",
        "dropped": "d",
        "loss": "+.3f",
        "margin": "+.2f",
        "accuracy": ".3f",
        "value_loss": ".3f",
        "kl_episode": ".2f",
        "teacher_kl": ".3f",
        "update_kl": ".2f",
        "lr": ".1e",
        "logprob_gap": ".0e",
        "tokens_computed": "d",
        "tokens_flat": "d",
    },
    "eval": {
        "success": ".3f",
        "answer_accuracy": ".3f",
        "call_accuracy": ".3f",
        "reward": "+.2f",
        "loss": ".3f",
        "margin": "+.2f",
        "accuracy": ".3f",
        "dropped": "d",
    },
}


def headline_metrics(line: Json) -> dict[str, str]:
    """Those of them that a line of metrics has, formatted, by name."""
    is_dpo = "margin" in line
    formatted = {}
    for name, number_format in _FORMATS[line["phase"].removesuffix("_again")].items():
        if name == "accuracy" and not is_dpo:
            continue  # it only sums up the others
        if name in ("dropped", "hinted") and not line.get(name):
            continue
        if line.get(name) is not None:
            formatted[name] = format(line[name], number_format)
    return formatted
