"""Notices a lost rank at once. Otherwise the others would only at their next exchange, a whole batch later."""

import os
import threading
from datetime import timedelta
from enum import IntEnum

import torch
import torch.distributed as dist

from agentrl.errors import RankLost
from agentrl.model.distributed.ranks import Ranks
from agentrl.model.distributed.ray.rank import report_error

INTERVAL_SECONDS = 0.5
GRACE_SECONDS = 3.0  # for the main thread to fail by itself, before the process is ended


class RankStatus(IntEnum):
    RUNNING = 0
    DONE = 1
    FAILED = 2


class Heartbeat:
    """A thread that exchanges every rank's status, and ends this process when another rank is lost."""

    def __init__(self, ranks: Ranks, timeout: float) -> None:
        self.failure = ""  # what happened to another rank
        self._ranks = ranks
        self._status = RankStatus.RUNNING
        self._stopped = threading.Event()
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self, status: RankStatus) -> None:
        """Tells the others how this rank ended. If it is DONE, waits for them."""
        self._status = status
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        cause = self._wait_for_a_loss()
        if cause is None:
            return
        self.failure = f"rank {self._ranks.rank}: {cause}"
        if not self._stopped.wait(GRACE_SECONDS):  # the main thread may be waiting where nothing can wake it
            if not report_error(RankLost(self.failure)):
                os.write(2, f"error: {self.failure}\n".encode())
            os._exit(1)

    def _wait_for_a_loss(self) -> str | None:
        """How another rank was lost. None if all ended well, or if this is the rank that failed."""
        while True:
            try:
                statuses = self._exchange_statuses()
            except RuntimeError:
                return "another rank was killed, or its host can't be reached. To go on, add --resume."
            if statuses[self._ranks.rank] == RankStatus.FAILED:
                return None
            if RankStatus.FAILED in statuses:
                return f"rank {statuses.index(RankStatus.FAILED)} stopped, and says why."
            if RankStatus.RUNNING not in statuses:
                return None
            self._stopped.wait(INTERVAL_SECONDS)

    def _exchange_statuses(self) -> list[int]:
        statuses = torch.zeros(self._ranks.world_size, dtype=torch.int64)
        statuses[self._ranks.rank] = int(self._status)
        dist.all_reduce(statuses, group=self._group)
        return statuses.tolist()
