"""Chooses the conversations that a report's file holds. Each is there whole, or not at all."""

from collections.abc import Sequence
from pathlib import Path

from agentrl.report.conversations import conversation, pack
from agentrl.report.outcomes import paying_terms
from agentrl.report.replay.selection import Selection
from agentrl.runs.episodes import StoredEpisode, in_groups

# These keep the file of a long run quick to write, and small enough for a browser.
MAX_PACKED_BYTES = 20_000_000
MAX_PACKED_MESSAGES = 300_000
MAX_CHARS_OF_STEP = 20_000_000  # in the messages of one step or evaluation, which a page unpacks at once


class ConversationPacks:
    """A pack for the first evaluation, the last one and the last step, and for others that are spread over the run."""

    def __init__(self, files: Sequence[Path], selection: Selection) -> None:
        self.texts: list[str] = []
        self.numbers: dict[str, int] = {}  # by a group's id, the place of its pack in `texts`
        self._selection = selection
        self._bytes = 0
        self._messages = 0

        evals = [path for path in files if path.name.startswith("eval")]
        steps = [path for path in files if path.name.startswith("train")]
        self._always = {*evals[:1], *evals[-1:], *steps[-1:]}

    def add(self, path: Path, episodes: Sequence[StoredEpisode], share: float) -> None:
        """Packs the selected groups of a file, unless that share of the budget is spent."""
        is_spent = self._bytes >= share * MAX_PACKED_BYTES or self._messages >= share * MAX_PACKED_MESSAGES
        if is_spent and path not in self._always:
            return

        chosen: list[StoredEpisode] = []
        chars = 0
        for group in in_groups(episodes):
            if chars < MAX_CHARS_OF_STEP and any(map(self._selection.matches, group)):
                chosen += group
                self.numbers[group[0].group_id] = len(self.texts)
                messages = [message for stored in group for branch in stored.branches for message in branch["messages"]]
                chars += sum(map(len, {message["content"] or "" for message in messages}))
                self._messages += len(messages)
        if chosen:
            paying = paying_terms(episodes)
            self.texts.append(pack(conversation(stored, paying) for stored in chosen))
            self._bytes += len(self.texts[-1])
