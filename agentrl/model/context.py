"""How many tokens a model takes in one row.

Some rotary embeddings (RoPE) change their frequencies once a row passes some length. A token's log-prob then depends on
how long its row becomes, and on the other rows of its pass, so the trainer can't score what the sampler drew. Such a
model's context ends at that length.
"""

from typing import Any

from agentrl.chat.loading import load_config, load_limits


def load_context(name: str, trust_remote_code: bool = False) -> int | None:
    """The most tokens in a row of a folder or hub model, if it has a limit. No weights are read."""
    declared = load_limits(name, trust_remote_code).context_length
    threshold = rope_threshold(load_config(name, trust_remote_code).get_text_config())
    return min(filter(None, [declared, threshold]), default=None)


def rope_threshold(config: Any) -> int | None:
    """The length past which a text model's rotary embedding depends on the length. None if it never does."""
    if getattr(config, "use_dynamic_ntk", False):  # the first Qwen's own code
        return config.seq_length

    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    thresholds = [_threshold(config, rope) for rope in [parameters, *by_layer_type]]
    return min(filter(None, thresholds), default=None)


def _threshold(config: Any, rope: dict[str, Any]) -> int | None:
    if "long_factor" in rope or "long_mscale" in rope:  # LongRoPE, which models' own code has under several names
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    if "dynamic" in str(rope.get("rope_type") or rope.get("type")):
        return config.max_position_embeddings
    return None
