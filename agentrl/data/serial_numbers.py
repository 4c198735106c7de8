"""Finds answers that were dates or times, until a spreadsheet saved them as its count of days: 45322 for 2024-01-31.

Such a number may as well be meant, so it is never converted. Only the file's other answers cast doubt on it.
"""

import datetime
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from agentrl.data.dates import possible_dates

_DAY_ZERO = datetime.datetime(1899, 12, 30)
_TIME = re.compile(r"\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?", re.IGNORECASE)
_TIME_AFTER_DATE = re.compile(rf"[ T]{_TIME.pattern}\Z", re.IGNORECASE)
_SERIAL_DATE = re.compile(r"[1-6]\d{4}(?:\.\d+)?")  # from 1927 to 2091
_RECENT_DAYS = range(36526, 51136)  # from 2000 to 2039
_SERIAL_TIME = re.compile(r"0\.\d+")


class Suspect(NamedTuple):
    message: str
    is_likely: bool  # the dates or times outnumber the file's other answers


class SerialNumbers:
    """Is shown each answer of a file."""

    def __init__(self) -> None:
        self._kinds: Counter[str] = Counter()  # of the answers that are no serial numbers
        self._first: dict[str, tuple[str, str]] = {}  # by kind, the place and the text of a serial number
        self._all_are_recent = True  # as where a whole column of dates was saved as numbers

    def add(self, where: str, answer: str) -> None:
        self._all_are_recent &= bool(_SERIAL_DATE.fullmatch(answer)) and int(float(answer)) in _RECENT_DAYS
        if _SERIAL_DATE.fullmatch(answer):
            self._first.setdefault("date", (where, answer))
        elif _SERIAL_TIME.fullmatch(answer):
            self._first.setdefault("time", (where, answer))
        elif possible_dates(_TIME_AFTER_DATE.sub("", answer)):
            self._kinds["date"] += 1
        else:
            self._kinds["time" if _TIME.fullmatch(answer) else "other"] += 1

    def suspects(self) -> Iterator[Suspect]:
        for kind, (where, answer) in self._first.items():
            is_likely = 2 * self._kinds[kind] > self._kinds.total()
            is_possible = kind == "date" and (self._kinds[kind] or self._all_are_recent)  # fractions are too common
            if not is_likely and not is_possible:
                continue
            moment = _DAY_ZERO + datetime.timedelta(minutes=round(float(answer) * 24 * 60))
            meant = f"{moment:%Y-%m-%d}" if kind == "date" else f"{moment:%H:%M}"
            message = (
                f"{where}: the answers seem to be {kind}s, and {answer} is how a spreadsheet saves the {kind} {meant}. "
                'Write it so or, if the number is meant, give its row the "checker" math.'
            )
            yield Suspect(message, is_likely)
