"""A page's texts. Each is stored once, and the rest of the data refers to it by its number."""

from agentrl.runs.monitor.safe_text import printable

MAX_TEXT_CHARS = 20_000_000  # in all texts together, past which viewers leave out what is bulky


class PageTexts:
    def __init__(self) -> None:
        self.strings: list[str] = []
        self.total_chars = 0
        self._numbers: dict[str, int] = {}

    def add(self, text: str) -> int:
        """Stores a text if it is new, and returns its number."""
        if text not in self._numbers:
            self.total_chars += len(text)
            self._numbers[text] = len(self.strings)
            self.strings.append(printable(text))
        return self._numbers[text]

    def is_full(self) -> bool:
        """Whether viewers should leave out what is bulky."""
        return self.total_chars >= MAX_TEXT_CHARS
