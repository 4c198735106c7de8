"""What the checkers of answers share: plain text from a reply, and the words that mark a claim, a hedge or a denial.

Every pattern that a checker runs on a reply must take time linear in its length.
"""

import re
import unicodedata

SENTENCE_END = re.compile(r"[.!?]\s|[。\n]")
# Talk about an answer announces none: "I hope this answer is helpful", "the answer is based on the search".
ANSWER_MARKER = re.compile(
    r"\b(?<!this )(?<!that )(?<!your )(?<!hope the )(?<!hope my )answer\b[*_]{0,2}"
    r"(?: (?:is|would be|must be)\b(?! based on| from| according to)|\s?[:=](?! (?:I|we) [a-z]+ed\b))|答案[是为:]",
    re.IGNORECASE,
)
HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|either|might|could|actually|instead|wait|correction)\b|或",
    re.IGNORECASE,
)
GIVING_UP = re.compile(
    r"(?<![\"“])\b(?:no (?:idea|clue)|i (?:really |honestly |just )?(?:do not|don't) know"
    r"|i(?: am|'m) (?:not sure|not certain|unsure)"
    r"|i(?: cannot| can't|(?: am|'m) (?:unable|not able) to) (?:know|tell|say|determine|answer))\b|(?<![\"“])我不知道",
    re.IGNORECASE,
)
# The words that hold a sentence together, or grade a word. None of them is a candidate for an answer.
FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a an the this that these those some any all both each every no not i you he she it we they me him her us them
        my your his its our their who whom whose what which when where why how there here am is are was were be been
        being has have had do does did will would can could may might must shall should and or but so as if than because
        since while though although of in on at to for from by with without about into over under after before until
        between near up down out off very quite rather too also just only still already now today tomorrow yesterday
        again more most less many much mostly partly mainly slightly fairly really successfully
        currently overall please""",
    )
)

_NOT = r"(?:(?<!\bif )\bnot|n't|\bcannot|\bnever|\bhardly|\bnor|\bneither)\b"
# What may stand before the answer itself
_OPENING = r"(?: (?:an?|the|be|option|choice|letter))*-?[ \"'“*_$(\[\\]{0,6}\Z"
_REJECTING_BEFORE = re.compile(rf"(?:{_NOT}|\bnon\b|\brule out|不是|≠|!=|\\neq?\b){_OPENING}", re.IGNORECASE)
_REJECTING_AFTER = re.compile(
    r"[\"'”*_$)\]\\]{0,6} (?:is|was)(?: also| clearly| just)?"
    r"(?: wrong| incorrect|(?: not|n't) (?:it|the answer|right|correct))\b",
    re.IGNORECASE,
)
# A negation reaches over a few words, but not into the next clause: "What is not red is blue" asserts blue.
_IN_REACH = r"(?: (?!(?:is|are|was|were|equals|and|but|so|because|since|by|then|only|just)\b)[\w']++){0,4}"
_DISBELIEF = (
    rf"{_NOT} (?:think|believe|say|sure|(?:true|correct|the case) that)|\bi doubt"
    r"|(?:\bis|'s|\bbe) (?:false|untrue|wrong|incorrect|a myth|a mistake) (?:that|to (?:say|think|claim))"
)
_CONTRAST = r"(?<!none other )than|compared to|opposed to|instead of|unlike|except|anything but|far from|no longer"
_DENYING_BEFORE = re.compile(
    rf"(?:{_NOT}{_IN_REACH}|(?:{_DISBELIEF})(?: (?!(?:and|but|so)\b)[\w']++){{0,8}}|\b(?:{_CONTRAST})){_OPENING}",
    re.IGNORECASE,
)
_DENYING_AFTER = re.compile(r"[\"'”*_$)\]\\]{0,6} (?:(?:is|was)(?: not|n't)|cannot be|can't be)\b(?! only| just)")
_REST_OF_QUESTION = re.compile(r"(?:(?! - [a-z]{2})[^.,;:!?\n—]){0,60}\?")
_CONTEXT_CHARS = 80

_PIECE_CHARS = 4096
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_THIN_THOUSANDS = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_PLAIN_SIGNS = str.maketrans("−⁄’‘ʼ", "-/'''")
_SPACES = re.compile(" {2,}")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox)\s?\{([^{}]{0,200})\}")


def normalize(text: str) -> str:
    """The text with plain digits, minus signs and apostrophes, and with single spaces. Line breaks and case stay."""
    text = _SUPERSCRIPT.sub(lambda power: f"^{{{power[0]}}}", text)  # or 4² would become 42
    text = _THIN_THOUSANDS.sub(",", text)
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    # Piece by piece, since a long run of accents is sorted in quadratic time.
    pieces = [text[start : start + _PIECE_CHARS] for start in range(0, len(text), _PIECE_CHARS)]
    text = "".join(unicodedata.normalize("NFKC", piece) for piece in pieces)
    return _SPACES.sub(" ", text.translate(_PLAIN_SIGNS)).strip(" ")


def without_text_commands(text: str) -> str:
    """The text with 5 cm for 5\\text{cm}, and so on."""
    return _SPACES.sub(" ", _TEXT_COMMAND.sub(r" \1 ", text).replace("\\ ", " ")).strip()


def words_in(text: str) -> set[str]:
    """The words that say what the text is about, in lower case."""
    return set(re.findall(r"\w+", text.casefold())) - FUNCTION_WORDS


def is_rejected(text: str, start: int, end: int) -> bool:
    """Whether what stands from `start` to `end` is called wrong outright: "not Paris", or "Paris is wrong"."""
    before = _REJECTING_BEFORE.search(text, max(0, start - _CONTEXT_CHARS), start)
    return bool(before or _REJECTING_AFTER.match(text, end))


def is_denied(text: str, start: int, end: int) -> bool:
    """Whether it is rejected, negated ("I don't think it is Paris"), or on the far side of a "than"."""
    before = _DENYING_BEFORE.search(text, max(0, start - _CONTEXT_CHARS), start)
    return bool(before or _DENYING_AFTER.match(text, end)) or is_rejected(text, start, end)


def is_asked(text: str, end: int) -> bool:
    """Whether the clause that goes on at `end` is a question."""
    return _REST_OF_QUESTION.match(text, end) is not None
