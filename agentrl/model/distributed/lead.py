"""Lets code that all ranks run use an object that only the lead has."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from agentrl.model.distributed.ranks import Ranks

T = TypeVar("T")


class _LeadProxy:
    def __init__(self, ranks: Ranks, target: object) -> None:
        self._ranks = ranks
        self._target = target

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._ranks.call_on_lead(lambda: getattr(self._target, method)(*args, **kwargs))

        return call


def on_lead(ranks: Ranks, target: T | None) -> T:
    """A stand-in for `target`, which is None on the other ranks. Methods run on the lead, and all get the result."""
    return cast(T, _LeadProxy(ranks, target))
