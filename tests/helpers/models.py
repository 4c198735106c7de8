"""Tiny random models and tokenizers, and naive versions of what the policy computes."""

import copy
import functools
from importlib import metadata

import peft
import pytest
import tokenizers
import torch
import transformers

from agentrl.config.settings import ComputeSettings, LoraSettings
from agentrl.model import fusion
from agentrl.model.cpu import onednn
from agentrl.model.lora import FusedLoraLinear
from agentrl.model.policy import Policy
from tests.helpers.files import ROOT, shared

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 640

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAG_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]

TINY_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "vocab_size": VOCAB,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
MOE = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
ROPE_THRESHOLD = 48
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}

# What each kind of tiny model adds to TINY_CONFIG.
ARCHITECTURES = {
    "llama": {"model_type": "llama"},
    "tied": {"model_type": "llama", "head_dim": 32, "tie_word_embeddings": True},  # vLLM has no smaller heads
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "sliding": {"model_type": "mistral", "sliding_window": 5},
    "mixed_windows": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "moe": {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 16, "head_dim": 16, **MOE},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, **MOE},
    "scaled_logits": {"model_type": "granite", "logits_scaling": 2.0},
    "granite4": {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
        "mamba_n_heads": 8,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.3,
        "attention_multiplier": 0.1,
        "logits_scaling": 0.5,
    },
    "gpt2": {"model_type": "gpt2"},
    "convolution": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    "softcap": {"model_type": "gemma2", "head_dim": 16, "attn_logit_softcapping": 1.0},
    "alibi": {"model_type": "bloom"},
    "looped": {"model_type": "hrm_text", "head_dim": 16, "H_cycles": 1, "L_cycles": 2},
    "mamba": {"model_type": "mamba"},
    "layer_dropout": {"model_type": "opt", "ffn_dim": 96, "dropout": 0.3},  # by the layer's own training mode
    "longrope": {"model_type": "phi3", "original_max_position_embeddings": ROPE_THRESHOLD, "rope_parameters": LONGROPE},
    "dynamic_rope": {
        "model_type": "llama",
        "max_position_embeddings": ROPE_THRESHOLD,
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
    },
}


def real_template(name):
    """The path of a real model's chat template."""
    try:
        trl = metadata.distribution("trl")
    except metadata.PackageNotFoundError:
        pytest.skip("needs the chat templates of the trl package, which make install adds")
    return str(trl.locate_file(f"trl/chat_templates/{name}.jinja"))


def minimind():
    """MiniMind's tokenizer, from the shared test data."""
    return transformers.AutoTokenizer.from_pretrained(shared("data/tokenizers/minimind"))


@functools.cache
def _trained_tokenizer():
    paths = [*sorted(ROOT.glob("tools/*.json")), ROOT / "datasets/tools/heldout.jsonl"]
    texts = [path.read_text() for path in paths]
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, VOCAB - len(TAG_TOKENS), show_progress=False, special_tokens=CONTROL_TOKENS)

    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.add_tokens(TAG_TOKENS)
    return tokenizer


def tiny_tokenizer():
    """A tokenizer of `VOCAB` tokens, trained on the built-in tools and tasks. The caller may change it."""
    return copy.deepcopy(_trained_tokenizer())


def save_tiny_model(folder, kind, seed=0):
    """Save a random model of one of the `ARCHITECTURES`, with the tiny tokenizer."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**TINY_CONFIG | copy.deepcopy(ARCHITECTURES[kind]))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def make_policy(folder, rank=4, device="cpu", **compute):
    """A policy whose adapters are not zero, so that leaving them out shows."""
    torch.manual_seed(0)
    policy = Policy(folder, LoraSettings(rank=rank), ComputeSettings(device=device, **compute))
    if rank:
        nudge(policy)
    return policy


@torch.no_grad()
def nudge(policy, size=0.01):
    """Add noise to the trained weights."""
    for parameter in policy.parameters.values():
        parameter += size * torch.randn_like(parameter)


def plain_model(policy):
    """A copy of the policy's weights behind transformers' own eager attention and peft's own adapters."""
    model = copy.deepcopy(policy.model)
    model.set_attn_implementation("eager")
    fusion.unfuse(model)
    for module in model.modules():
        if isinstance(module, FusedLoraLinear):
            module.__class__ = peft.tuners.lora.Linear
        elif isinstance(module, onednn.TunedLinear):
            module.__class__ = type(module).__base__
    return model


def plain_logprobs(model, ids, positions, temperature=1.0):
    """The log-probs of the ids at `positions`, from one ordinary forward pass over the row."""
    ids = torch.tensor(ids, device=model.device)
    positions = torch.tensor(list(positions), device=model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0].float()
    logprobs = (logits / temperature).log_softmax(-1)
    return logprobs[positions - 1, ids[positions]]


def gradients(model):
    """A copy of each gradient that exists, by its parameter's name."""
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.grad is not None}
