"""The scores in a log, and which of them mark a failed run."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

from agentrl.config.settings import NO_SCORE, LogSettings
from agentrl.data.pairs import read_rating
from agentrl.data.values import find_value, fold_key
from agentrl.episode import Json
from agentrl.errors import InputError, suggest

# Where a score's name has only these words, more is surely better. Of "toxicity" or "latency" it is not.
_MERITS = {"score", "reward", "success", "succeeded", "correct", "correctness", "accuracy", "passed", "resolved"}
_MERITS |= {"rating", "feedback", "quality", "helpful", "helpfulness", "thumbs", "satisfaction", "relevance"}
_QUALIFIERS = {"is", "user", "human", "task", "answer", "final", "overall", "total", "eval", "judge", "up"}
_VERDICTS = {"pass": 1.0, "passed": 1.0, "correct": 1.0, "success": 1.0, "positive": 1.0, "up": 1.0}
_VERDICTS |= {"fail": 0.0, "failed": 0.0, "incorrect": 0.0, "failure": 0.0, "negative": 0.0, "down": 0.0}
_VERDICTS |= {"helpful": 1.0, "👍": 1.0, "unhelpful": 0.0, "not_helpful": 0.0, "👎": 0.0}
_SCORE_GROUPS = ("scores", "ratings", "rewards")
_SCALES = (1, 5, 10, 100)
_PASS_SHARE = 0.7


def scores_in(places: Iterable[Json], wanted: str | None) -> Json:
    """By name, the values in these objects that are scores by their key, or else the one that the user has named."""
    scores: Json = {}
    for place in (each for outer in places for each in (outer, *_groups_in(outer))):
        if wanted:
            found = {wanted: find_value(place, wanted)}
        else:
            found = {key: value for key, value in place.items() if _is_merit(key) and not _is_group(value)}
        scores |= {name: value for name, value in found.items() if value not in (None, "")}
    return scores


def _groups_in(place: Json) -> list[Json]:
    """Such as {"feedback": {"rating": 2, "comment": "Slow."}}."""
    groups = ((key, value) for key, value in place.items() if _is_group(value))
    return [value for key, value in groups if _is_merit(key) or fold_key(key) in _SCORE_GROUPS]


def _is_group(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys() & {"score", "value"}


def read_score(value: Any) -> float | None:
    """A number, or a verdict such as true or "bad" as 1 or 0. None for anything else, such as a comment."""
    if isinstance(value, dict):
        value = value.get("score", value.get("value"))
    if value is None or value == "":
        return None
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return float(value) if math.isfinite(float(value)) else None
    with contextlib.suppress(ValueError):
        return float(read_rating(value))
    return _VERDICTS.get(fold_key(str(value)))


def _is_merit(name: str) -> bool:
    words = set(fold_key(name).split("_"))
    return bool(words & _MERITS) and words <= _MERITS | _QUALIFIERS


class PassMarks:
    """What each of a log's scores must be for a run to be taught."""

    def __init__(self, every_score: Iterable[Json], settings: LogSettings, source: str) -> None:
        highest: dict[str, float] = {}
        unread: list[tuple[str, Any]] = []
        for scores in every_score:
            for name, value in scores.items():
                if (number := read_score(value)) is not None:
                    highest[name] = max(number, highest.get(name, number))
                elif isinstance(value, str | list) and value:
                    unread.append((name, value))

        names = _chosen_names(sorted(highest), settings.score, source)
        self.unread = [
            (name, value) for name, value in unread if name in names or (_is_merit(name) and not settings.score)
        ]
        self.ignored = sorted(highest.keys() - names)
        self._ranges = {name: _passing_range(highest[name], settings) for name in names}

    def values(self, every_score: Iterable[Json]) -> list[tuple[str, float]]:
        """The scores that count."""
        counted = ((name, scores.get(name)) for scores in every_score for name in self._ranges)
        return [(name, number) for name, value in counted if (number := read_score(value)) is not None]

    def extremes(self, every_score: Iterable[Json]) -> list[Json]:
        """The lowest and the highest of each score, which decide as all would."""
        values = sorted(self.values(every_score))
        return [dict(values), dict(reversed(values))]

    def passes(self, values: list[tuple[str, float]]) -> bool | None:
        """None without a score."""
        if not values:
            return None
        return all(self._ranges[name][0] <= value <= self._ranges[name][1] for name, value in values)

    def rule(self) -> str:
        """What a run needs, in words. Empty if no score counts."""
        return " and ".join(f'a "{name[:40]}" {_in_words(*limits)}' for name, limits in self._ranges.items())


def _chosen_names(names: list[str], wanted: str | None, source: str) -> list[str]:
    if wanted == NO_SCORE:
        return []
    if wanted:
        chosen = [name for name in names if fold_key(name) == fold_key(wanted)]
        if not chosen:
            raise InputError(f"logs.score: {source} has no number or verdict named {wanted}.{suggest(wanted, names)}")
        return chosen
    chosen = [name for name in names if _is_merit(name)]
    if names and not chosen:
        raise InputError(
            f"{source} has scores of which it is not clear whether more is better: {', '.join(names)[:200]}. Pass one "
            f"as --logs.score, with --logs.max_score if less is better. To teach every run, pass {NO_SCORE}."
        )
    return chosen


def _passing_range(highest: float, settings: LogSettings) -> tuple[float, float]:
    most = math.inf if settings.max_score is None else settings.max_score
    if settings.min_score is not None:
        return settings.min_score, most
    if settings.max_score is not None:
        return -math.inf, most
    return round(_PASS_SHARE * next((top for top in _SCALES if highest <= top), highest), 9), most


def _in_words(least: float, most: float) -> str:
    limits: Mapping[str, float] = {"at least": least, "at most": most}
    return "of " + " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit))
