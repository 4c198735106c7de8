"""Text to ids and back, such that only the template can write a control token."""

import re
from collections.abc import Sequence
from typing import Any

_BREAK = "\ufdd0"  # a Unicode noncharacter; the encoder cuts the text there and drops it


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._anchor = tokenizer, tokenizer.eos_token or ""
        # All added tokens, since </tool_response> and the like are often not marked as special.
        self.controls: dict[str, int] = {
            text: token for text, token in tokenizer.get_added_vocab().items() if len(text.strip()) > 1
        }
        self._control_start = re.compile(f"(?=(?:{'|'.join(map(re.escape, self.controls)) or '(?!)'}))(.)", re.DOTALL)

    def escape(self, value: Any) -> Any:
        """`value` with a break inside each control token that its strings spell."""
        if isinstance(value, str):
            return self._control_start.sub(rf"\1{_BREAK}", value.encode(errors="replace").decode())
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str, *, start: bool = False) -> tuple[int, ...]:
        """`start` says that nothing comes before the text."""
        ids: list[int] = []
        for piece in text.split(_BREAK):
            # Some tokenizers put a space before the first word. After a control token they don't.
            anchor = "" if start and not ids else self._anchor
            ids += self._tokenizer.encode(anchor + piece, add_special_tokens=False, verbose=False)[bool(anchor) :]
        return tuple(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
