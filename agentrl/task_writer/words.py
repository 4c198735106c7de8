"""Names such as listLoans and member_id as plain words, and the English that tools' names are made of."""

import re

from agentrl.system.files import strict_json

Words = tuple[str, ...]
Scalar = str | int | float | bool


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


READING_VERBS = _set(
    "get list find search look lookup read fetch show query retrieve view describe count check calculate compute "
    "convert translate browse inspect"
)
CHANGING_VERBS = _set(
    "add append apply approve archive assign borrow buy cancel charge checkout clear close complete create decrement "
    "delete deploy disable drop edit enable erase exec execute extend finish increment insert install invite kill lend "
    "make mark merge modify move overwrite pay publish purge push put reject remove rename renew replace reserve reset "
    "restart restore revoke run save sell send set start stop submit subscribe terminate toggle truncate update upload "
    "upsert wipe withdraw write return"
)
# In a name they may be nouns, as in book_details. At the start of a description they are not.
VERBS_OR_NOUNS = _set(
    "book change commit copy deposit email grant issue log notify open order place post purchase record refund "
    "register schedule ship store transfer"
)
# They name a thing only together with its kind: a member's id, a book's title.
HANDLES = _set("id name title code key number uuid slug")
_FILLERS = _set("up all info information detail details data result results record")
_PREPOSITIONS = _set("by for of from in with")


def split_name(name: str) -> Words:
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name)
    return tuple(re.findall(r"[^\W_]+", spaced.casefold()))


def singular(word: str) -> str:
    if word.endswith("ies") and len(word) > 4:
        return word[:-3] + "y"
    if word.endswith(("ches", "shes", "sses", "xes")):
        return word[:-2]
    return word if word.endswith(("ss", "us", "is")) or len(word) < 3 else word.removesuffix("s")


def kind_of(name: str) -> Words:
    """A name's words, such that `bookIds` and `book_id` have the same."""
    return tuple(map(singular, split_name(name)))


def subject_of(tool: str) -> Words:
    """What a tool is about: "loan" for list_loans_by_member, and for renew_loan."""
    words = list(kind_of(tool))
    verbs = [index for index, word in enumerate(words[:-1]) if word in READING_VERBS | CHANGING_VERBS]
    words = words[verbs[0] + 1 :] if verbs else words
    end = next((index for index, word in enumerate(words) if index and word in _PREPOSITIONS), None)
    return tuple(word for word in words[:end] if word not in _FILLERS) or ("result",)


def spelled(value: Scalar) -> str:
    """As it stands in a request or an answer."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return value if isinstance(value, str) else strict_json.dumps(value)


def mentions(text: str, value: Scalar, match_case: bool = False) -> bool:
    """Whether the value stands in the text, and not only as a part of a word or a number."""
    pattern = rf"(?<![A-Za-z\d])(?<!\d\.){re.escape(spelled(value))}(?![A-Za-z\d]|\.\d)"
    return re.search(pattern, text, 0 if match_case else re.IGNORECASE) is not None
