"""Tells whether a token id means the same to another model as to the policy and, if not, how they differ."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

# Tokenizers with one vocabulary can still split digits, spaces or accents differently.
SAMPLE_TEXT = 'It\'s 12345.67 in Zürich (北京):\n\n    {"name": "get_time"}'
IDS_PER_REQUEST = 4096


def vocab_size(tokenizer: Any) -> int:
    """One more than the highest id. A model's embedding may be padded beyond it."""
    return max(tokenizer.get_vocab().values()) + 1


def vocabulary_difference(ours: Any, theirs: Any) -> str | None:
    """How another tokenizer's tokens and their ids differ from the policy's, or None."""
    our_tokens = {index: token for token, index in ours.get_vocab().items()}
    their_tokens = {index: token for token, index in theirs.get_vocab().items()}
    if our_tokens.keys() != their_tokens.keys():
        return f"it has {len(their_tokens):,} tokens, and the policy's has {len(our_tokens):,}"
    for index, token in sorted(our_tokens.items()):
        if their_tokens[index] != token:
            return _describe(index, token, their_tokens[index])
    return None


def tokenizer_difference(ours: Any, theirs: Any) -> str | None:
    """The same, or else whether it splits text differently. Chat templates are not compared."""
    difference = vocabulary_difference(ours, theirs)
    if difference:
        return difference
    if ours.encode(SAMPLE_TEXT, add_special_tokens=False) != theirs.encode(SAMPLE_TEXT, add_special_tokens=False):
        return "it has the same tokens, but splits text into them differently"
    return None


def decoding_difference(ours: Any, decode: Callable[[Sequence[int]], str]) -> str | None:
    """The same for a tokenizer that can only be asked to decode, as a server's. It decodes all the policy's ids."""

    def differs(ids: Sequence[int]) -> bool:
        # Without white space, which versions of transformers clean up differently.
        return "".join(ours.decode(ids).split()) != "".join(decode(ids).split())

    def first_difference(ids: Sequence[int]) -> int:
        return ids[bisect.bisect_left(range(len(ids)), True, key=lambda last: differs(ids[: last + 1]))]

    all_ids = sorted(ours.get_vocab().values())
    for start in range(0, len(all_ids), IDS_PER_REQUEST):
        ids = all_ids[start : start + IDS_PER_REQUEST]
        if differs(ids):
            index = first_difference(ids)
            return _describe(index, ours.decode([index]), decode([index]))
    return None


def _describe(index: int, ours: str, theirs: str) -> str:
    return f"the id {index} is {theirs!r} to it, and {ours!r} to the policy"
