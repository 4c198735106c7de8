"""What the checkers of answers share: plain text from a reply, and the words that mark a claim or a hedge.

Every pattern that a checker runs on a reply must take time linear in its length.
"""

import re
import unicodedata

SENTENCE_END = re.compile(r"[.!?]\s|[。\n]")
ANSWER_MARKER = re.compile(r"\banswer\b[*_]{0,2}(?: (?:is|would be|must be)\b|\s?[:=])|答案[是为:]", re.IGNORECASE)
HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|either|might|could|actually|instead|wait|correction)\b|或",
    re.IGNORECASE,
)

_PIECE_CHARS = 4096
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_THIN_THOUSANDS = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SPACES = re.compile(" {2,}")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox)\s?\{([^{}]{0,200})\}")


def normalize(text: str) -> str:
    """The text with plain digits and minus signs, and with single spaces. Line breaks and case stay."""
    text = _SUPERSCRIPT.sub(lambda power: f"^{{{power[0]}}}", text)  # or 4² would become 42
    text = _THIN_THOUSANDS.sub(",", text)
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    # Piece by piece, since a long run of accents is sorted in quadratic time.
    pieces = [text[start : start + _PIECE_CHARS] for start in range(0, len(text), _PIECE_CHARS)]
    text = "".join(unicodedata.normalize("NFKC", piece) for piece in pieces)
    return _SPACES.sub(" ", text.replace("−", "-").replace("⁄", "/")).strip(" ")


def without_text_commands(text: str) -> str:
    """The text with 5 cm for 5\\text{cm}, and so on."""
    return _SPACES.sub(" ", _TEXT_COMMAND.sub(r" \1 ", text).replace("\\ ", " ")).strip()
