"""Constrained decoding with llguidance: which tokens a grammar allows next.

SGLang and vLLM run the same library on the same grammar. So the trainer can compute a reply's masks again from its
ids, whichever engine sampled it.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from agentrl.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask = bytes | None  # a bit for each token id, the lowest first, set if it is allowed. None allows all.

_CACHED_GRAMMARS = 64
_CACHED_MASKS = 1024
_MAX_REASON_CHARS = 200
_OF_A_SCHEMA = "failed to compile JSON schema: "


class GrammarError(InputError):
    """Decoding can't be held to what was asked for."""


@functools.lru_cache(_CACHED_MASKS)
def _shared(mask: bytes) -> bytes:
    """One object for equal masks. Each takes some 20 kB, and most tokens of a text have the same."""
    return mask


class Grammar:
    """A compiled grammar. Its `text` is in llguidance's dialect of Lark, and ends each reply with a stop token."""

    def __init__(self, text: str, start: "LLMatcher") -> None:
        self.text = text
        self._start = start

    def matcher(self) -> "Matcher":
        """For a reply that is yet to begin."""
        return Matcher(self._start.deep_copy())

    def allows(self, ids: Sequence[int]) -> bool:
        """Whether a reply may begin with the ids."""
        return self._start.deep_copy().consume_tokens(list(ids))

    def masks(self, ids: Sequence[int]) -> list[Mask]:
        """The mask under which each of a reply's ids was sampled."""
        matcher = self.matcher()
        masks: list[Mask] = []
        for token in ids:
            mask = matcher.mask()
            # A server with other masks than ours must show as a log-prob gap, and not as an infinite loss.
            masks.append(mask if _is_allowed(mask, token) else None)
            matcher.advance(token)
        return masks


def _is_allowed(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)


class Matcher:
    """Follows one reply through its grammar. If that runs into one of llguidance's limits, it allows only the end."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def mask(self) -> bytes:
        return _shared(self._matcher.compute_bitmask())

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def forced_ids(self) -> list[int]:
        """The next ids, as far as the grammar leaves no choice."""
        return self._matcher.compute_ff_tokens()

    def masks_along(self, draft: Sequence[int]) -> list[Mask]:
        """The next mask, and the one after each token of a draft, without advancing."""
        masks: list[Mask] = []
        mask = self.mask()
        for token in draft:
            if not _is_allowed(mask, token):
                break  # so it won't be sampled, and nothing after it is used
            masks.append(mask)
            self.advance(token)
            mask = self.mask()
        if masks:
            self._matcher.rollback(len(masks))
        return [*masks, mask] + [None] * (len(draft) - len(masks))


class Grammars:
    """Compiles grammars for one tokenizer. Until the first, it costs nothing."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def __reduce__(self) -> tuple[type["Grammars"], tuple[Any]]:
        """A user's tokenizer may hold one, and be pickled. What was compiled can't be."""
        return Grammars, (self._tokenizer,)

    @functools.cached_property
    def _vocabulary(self) -> "LLTokenizer":
        import llguidance.hf

        try:
            return llguidance.hf.from_tokenizer(self._tokenizer)
        except ValueError as error:
            raise GrammarError(f"llguidance can't read this model's tokenizer: {error}") from None

    @functools.cached_property
    def special_ids(self) -> dict[str, int]:
        """The tokens that a grammar must name by their id, since no text matches them."""
        added = self._tokenizer.get_added_vocab()
        return {text: token for text, token in added.items() if self._vocabulary.is_special_token(token)}

    def token_bytes(self, token: int) -> bytes:
        """They may be only a part of a character. An id in the padding of a model's vocabulary has none."""
        return self._vocabulary.decode_bytes([token]) if token < self._vocabulary.vocab_size else b""

    def _compile(self, text: str) -> Grammar:
        """Raises GrammarError."""
        from llguidance import LLMatcher

        start = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(text), log_level=0)
        start.compute_bitmask()  # some limits are met only here
        if start.is_error():
            first, *others = start.get_error().splitlines()
            reason = first.split("): ", 1)[-1]  # without its place in the grammar
            reason += "".join(
                line.removeprefix("error:") for line in others if line.startswith("error:")
            )  # a pattern's
            raise GrammarError(reason.removeprefix(_OF_A_SCHEMA)[:_MAX_REASON_CHARS])
        return Grammar(text, start)
