"""What the report on one run asks of `agentrl watch`."""

import re
from collections.abc import Mapping
from pathlib import Path

from agentrl.episode import Json
from agentrl.report.compared_run import DAMAGE
from agentrl.report.conversations import conversation, pack
from agentrl.report.index import EpisodeIndex
from agentrl.report.replay.selection import Selection
from agentrl.report.run_data import run_data
from agentrl.report.task_scores import FileStamp, file_stamp
from agentrl.report.texts import PageTexts
from agentrl.report.trees import group_tree
from agentrl.runs.episodes import StoredEpisode, in_groups, read_stored
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import episode_file, episode_files, read_decoder

GROWTH = 2  # an index may grow to this many times its budget, before it is thinned out by building it anew

_GROUP_ID = re.compile(r"(?P<phase>train|eval)-(?P<step>\d{1,9})-\d+")


class WatchedRun:
    """A run's folder, of which each episode file is read once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._index = EpisodeIndex([], Selection())
        self._indexed: list[FileStamp] = []
        self._damaged: list[str] = []  # the names of episode files

    def answer(self, resource: str, query: Mapping[str, str]) -> Json | None:
        """None if the page has no such resource."""
        if resource == "data":
            step = query.get("step", "")
            return self.data(int(step) if re.fullmatch(r"\d{1,9}", step) else None) | {"trouble": self._trouble()}
        if resource == "tree":
            return self.tree(query.get("group", ""))
        if resource == "conversations":
            return {"pack": pack(map(conversation, self._group(query.get("group", ""))))}
        return None

    def data(self, step: int | None) -> Json:
        """If the run is too large to list whole, the rows are all those of `step`, where one is given."""
        self._update_index()
        if step is None or self._index.is_complete:
            return run_data(self.path, self._index, filtered=False)
        selection = Selection(step=step)
        return run_data(self.path, EpisodeIndex(selection.files(self.path), selection), filtered=True)

    def tree(self, group_id: str) -> Json:
        group = self._group(group_id)
        if not group:
            return {"tree": None}
        texts = PageTexts()
        tree = group_tree(group, read_decoder(self.path), texts)
        return {"tree": tree, "strings": texts.strings}

    def _group(self, group_id: str) -> list[StoredEpisode]:
        match = _GROUP_ID.fullmatch(group_id)
        path = match and episode_file(self.path, match["phase"], int(match["step"]))
        if not path or not path.is_file():
            return []
        return next((group for group in in_groups(read_stored(path)) if group[0].group_id == group_id), [])

    def _update_index(self) -> None:
        stamps = [file_stamp(file.path) for file in episode_files(self.path)]
        has_only_grown = bool(self._indexed) and stamps[: len(self._indexed)] == self._indexed  # or it was rolled back
        if has_only_grown:
            for stamp in stamps[len(self._indexed) :]:
                self._add(stamp.path, GROWTH)
        if not has_only_grown or self._index.is_over_budget(GROWTH):
            self._index = EpisodeIndex([], Selection())
            self._damaged = []
            for number, stamp in enumerate(stamps, 1):
                self._add(stamp.path, number / len(stamps))
        self._indexed = stamps

    def _add(self, path: Path, share: float) -> None:
        try:
            self._index.add(path, share)
        except FileNotFoundError:  # it was rolled back just now
            pass
        except DAMAGE:
            self._damaged.append(f"episodes/{path.name}")

    def _trouble(self) -> str:
        files = printable(", ".join(self._damaged))
        return files and f"Episodes are left out, since they can't be read: {files}."
