"""Text to ids and back, such that only the template can write a control token."""

import re
from collections.abc import Sequence
from typing import Any

_BREAK = "\ufdd0"  # a Unicode noncharacter: `encode` cuts the text there and drops it
_MATCH_NOTHING = "(?!)"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# A tokenizer needs some 200 bytes for each character that it is given, so longer text is first measured in chunks.
_CHUNK_CHARS = 2**16
# Chunks can have a few more tokens than their text has in one piece, but never this many times as many.
_SURELY_TOO_LONG = 2


def describe_length(length: int, max_tokens: int) -> str:
    """A prompt's length, for an error. Far past `max_tokens`, `Codec.encode` may have stopped counting."""
    return f"at least {length}" if length >= _SURELY_TOO_LONG * max_tokens else str(length)


class Codec:
    """A tokenizer that keeps text from tasks and tools from becoming control tokens.

    Such text goes through `escape` before the template renders it, and `encode` then spells it with ordinary tokens.
    `max_tokens` is the length of the longest sequence that anyone will use.
    """

    def __init__(self, tokenizer: Any, max_tokens: int | None = None) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._anchor = tokenizer.eos_token or ""

        # The id of each control token. All added tokens count: </tool_response> is often not marked as special.
        self.controls: dict[str, int] = {}
        for text, token_id in tokenizer.get_added_vocab().items():
            if len(text.strip()) > 1:
                self.controls[text] = token_id

        # It starts with a set of characters, which `re` finds many times faster than a look-ahead.
        first_chars = "|".join(map(re.escape, {text[0] for text in self.controls})) or _MATCH_NOTHING
        any_control = "|".join(map(re.escape, self.controls))
        self._control_first_char = re.compile(f"({first_chars})(?<=(?={any_control}).)", re.DOTALL)

    def escape(self, value: Any) -> Any:
        """A copy of a JSON-like value, with a break inside each control token that its strings spell."""
        if isinstance(value, str):
            encodable = value.encode(errors="replace").decode()  # tokenizers refuse lone surrogates
            return self._control_first_char.sub(rf"\1{_BREAK}", encodable)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def encode(self, text: str, *, start: bool = False) -> tuple[int, ...]:
        """The ids of rendered text. `start` says that nothing comes before it.

        Of text that is far longer than `max_tokens`, only the beginning may be encoded. That is still too long, so
        whoever checks the length refuses it, at a cost that does not grow with the text.
        """
        if self._max_tokens and len(text) > _CHUNK_CHARS:
            beginning: list[int] = []
            for offset in range(0, len(text), _CHUNK_CHARS):
                beginning += self._encode(text[offset : offset + _CHUNK_CHARS], start and not offset)
                if len(beginning) >= _SURELY_TOO_LONG * self._max_tokens:
                    return tuple(beginning)
        return self._encode(text, start)

    def decode(self, ids: Sequence[int]) -> str:
        """The exact text of the ids, control tokens included."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def settled(self, ids: Sequence[int]) -> Sequence[int]:
        """The ids of an unfinished text, but for a run of byte tokens at its end. One bad byte spoils such a run."""
        end = len(ids)
        while end and _BYTE_TOKEN.fullmatch(self._tokenizer.convert_ids_to_tokens(ids[end - 1]) or ""):
            end -= 1
        return ids[:end]

    def _encode(self, text: str, start: bool) -> tuple[int, ...]:
        ids: list[int] = []
        for piece in text.split(_BREAK):
            is_first = start and not ids
            if is_first or not self._anchor:
                ids += self._tokenize(piece)
            else:
                # Some tokenizers put a space before the first word, but not after a control token.
                ids += self._tokenize(self._anchor + piece)[1:]
        return tuple(ids)

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
