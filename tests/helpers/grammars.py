"""Grammars for the tiny tokenizer, and the plainest way to score a turn under one."""

import functools

import llguidance
import llguidance.hf
import torch

from tests.helpers.models import tiny_tokenizer

SHORT_JSON = 'start: "The answer is " value <[2]>\nvalue: %json {"type": "string", "maxLength": 5}\n'
WORDS = "start: /[a-z ]{3,40}/ <[2]>\n"


@functools.cache
def _vocabulary():
    return llguidance.hf.from_tokenizer(tiny_tokenizer())


def masked_distributions(model, turn, temperature):
    """The log-probs of all tokens at each place of the reply, [places, vocab]."""
    ids = torch.tensor([turn.prompt_ids + turn.output_ids])
    logits = model(input_ids=ids).logits[0, len(turn.prompt_ids) - 1 : -1] / temperature
    allowed = torch.ones_like(logits, dtype=torch.bool)
    if turn.grammar:
        matcher = llguidance.LLMatcher(_vocabulary(), turn.grammar)
        for place, token in enumerate(turn.output_ids):
            bias = list(matcher.compute_logit_bias())
            allowed[place] = torch.tensor(bias + [0] * (logits.shape[1] - len(bias))) > 0
            assert matcher.consume_token(token)
    return logits.masked_fill(~allowed, -torch.inf).log_softmax(-1)


def masked_logprobs(model, turn, temperature):
    return masked_distributions(model, turn, temperature)[range(len(turn.output_ids)), turn.output_ids]
