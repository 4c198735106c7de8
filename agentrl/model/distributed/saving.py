"""Stopping and saving on several ranks. A save needs them all, so it works only where all stop at the same point."""

import contextlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from agentrl.model.distributed import interrupts
from agentrl.model.distributed.ranks import Ranks

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class SaveCoordinator:
    """Keeps the processes of a run in step while they stop or save. With one process it never waits."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def once(self, work: Callable[[], T]) -> T:
        """Does work on the run folder in one process, and gives all its result."""
        return self._ranks.call_on_lead(work)

    def write(self, state: Mapping[str, "Tensor"], open_folder: Callable[[], AbstractContextManager[Path]]) -> None:
        """Writes the trainer's state. One process opens the folder, and all write their shards in it."""
        from agentrl.model.distributed.state import write_state

        if not self._ranks.is_lead:
            write_state(self._ranks.broadcast(None), state, is_lead=False)
            return
        with open_folder() as folder:
            write_state(self._ranks.broadcast(folder.resolve()), state, is_lead=True)

    def deferring_signals(self) -> AbstractContextManager[None]:
        """With several ranks, a signal within this block waits for `stop_if_signalled`."""
        if self._ranks.world_size == 1:
            return contextlib.nullcontext()
        return interrupts.held()

    def stop_if_signalled(self) -> None:
        """Between steps: if any rank has had a signal, all exit."""
        if self._ranks.world_size == 1:
            return
        signal_number = max(self._ranks.all_gather(interrupts.requested()))
        if signal_number:
            self._ranks.shared_error = SystemExit(128 + signal_number)
            raise self._ranks.shared_error

    def can_save_after(self, error: BaseException) -> bool:
        return self._ranks.world_size == 1 or error is self._ranks.shared_error

    def abandon_save(self) -> None:
        """This process's save failed. The others may still be inside theirs, so it must not wait for them."""
        self._ranks.shared_error = None
