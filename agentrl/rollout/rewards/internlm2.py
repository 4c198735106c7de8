"""Reads an InternLM2 reward model, such as internlm2-1_8b-reward, as the Llama classifier that it equals.

Its own code was written for transformers 4 and fails under 5, so none of it is run.
"""

from pathlib import Path
from typing import Any

import huggingface_hub
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from agentrl.chat.loading import split_revision
from agentrl.episode import Json
from agentrl.model import stock
from agentrl.system.files import strict_json
from agentrl.system.files.reading import read_text

ARCHITECTURE = "InternLM2ForRewardModel"
WORD_START = "▁"  # as SentencePiece writes a space

_SHARED_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
    "pad_token_id",
    "reward_token_id",
)
_LLAMA_NAMES = {
    "tok_embeddings.": "embed_tokens.",
    "attention_norm.": "input_layernorm.",
    "ffn_norm.": "post_attention_layernorm.",
    "attention.wo.": "self_attn.o_proj.",
    "feed_forward.w1.": "mlp.gate_proj.",
    "feed_forward.w3.": "mlp.up_proj.",
    "feed_forward.w2.": "mlp.down_proj.",
    "v_head.": "score.",
}
_FUSED_QKV = "attention.wqkv."


def is_internlm2_reward(stored_config: Json) -> bool:
    """Whether this content of a config.json is that of an InternLM2 reward model."""
    return ARCHITECTURE in (stored_config.get("architectures") or ())


def load(name: str, stored_config: Json, dtype: torch.dtype) -> tuple[Any, Any]:
    """The classifier and its tokenizer, from a folder or the hub."""
    folder = Path(name)
    if not folder.is_dir():
        repository, revision = split_revision(name)
        patterns = ["*.safetensors", "tokenizer*.json", "tokenizer.model"]
        folder = Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))

    config = _llama_config(stored_config)
    weights: dict[str, Tensor] = {}
    for file in sorted(folder.glob("*.safetensors")):
        for weight_name, weight in load_file(file).items():
            weights.update(_llama_weights(weight_name, weight, config))
    if not weights:
        raise ValueError("it has no safetensors file")
    return stock.build(transformers.LlamaForSequenceClassification, config, weights, dtype), _load_tokenizer(folder)


def _llama_config(stored: Json) -> Any:
    rope = {"rope_type": "default", "rope_theta": stored["rope_theta"]}
    scaling = stored.get("rope_scaling")
    if scaling:
        rope |= {"rope_type": scaling["type"], "factor": scaling["factor"]}
    fields = {name: stored[name] for name in _SHARED_FIELDS}
    return transformers.LlamaConfig(**fields, attention_bias=stored["bias"], rope_parameters=rope, num_labels=1)


def _llama_weights(name: str, weight: Tensor, config: Any) -> dict[str, Tensor]:
    """One of InternLM2's weights as one or three of Llama's."""
    if _FUSED_QKV not in name:
        for own, llama in _LLAMA_NAMES.items():
            name = name.replace(own, llama)
        return {name: weight}

    # For each key head, the rows are those of its query heads, then its own, then those of its value head.
    heads = weight.unflatten(0, (config.num_key_value_heads, -1, config.head_dim))
    parts = {"q_proj": heads[:, :-2], "k_proj": heads[:, -2:-1], "v_proj": heads[:, -1:]}
    return {name.replace(_FUSED_QKV, f"self_attn.{part}."): rows.flatten(0, 2) for part, rows in parts.items()}


def _load_tokenizer(folder: Path) -> Any:
    settings = strict_json.loads(read_text(folder / "tokenizer_config.json"))
    controls = {int(token_id): token["content"] for token_id, token in settings["added_tokens_decoder"].items()}
    if (folder / "tokenizer.json").is_file():
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    else:
        backend = _convert_sentencepiece(folder / "tokenizer.model", controls)
    backend.add_special_tokens(list(controls.values()))

    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **{name: settings[name] for name in names})


def _convert_sentencepiece(file: Path, controls: dict[int, str]) -> Any:
    """A SentencePiece BPE model as a fast tokenizer. The control tokens take the places of the pieces at their ids."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_file=str(file))
    vocabulary = {controls.get(index, model.id_to_piece(index)): index for index in range(model.vocab_size())}

    # SentencePiece joins the two neighbours whose joined piece has the highest score.
    merges = []
    for piece in sorted(vocabulary, key=lambda piece: -model.get_score(vocabulary[piece])):
        for cut in range(1, len(piece)):
            if piece[:cut] in vocabulary and piece[cut:] in vocabulary:
                merges.append((piece[:cut], piece[cut:]))

    unknown = model.id_to_piece(model.unk_id())
    bpe = tokenizers.models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    normalizers: list[Any] = [tokenizers.normalizers.Replace(" ", WORD_START)]
    if model.normalize("a").startswith(WORD_START):
        normalizers.insert(0, tokenizers.normalizers.Prepend(WORD_START))

    tokenizer = tokenizers.Tokenizer(bpe)
    tokenizer.normalizer = tokenizers.normalizers.Sequence(normalizers)
    return tokenizer
