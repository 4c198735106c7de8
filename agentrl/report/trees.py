"""A group's episodes with their tokens, as a tree of shared prefixes. assets/tree.js draws it."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agentrl.config.applications import Viewer, applications
from agentrl.episode import Episode, Json
from agentrl.model.tree.trie import common_prefix
from agentrl.report.outcomes import aid
from agentrl.report.replay.selection import Selection
from agentrl.report.texts import PageTexts
from agentrl.runs.episodes import StoredEpisode, in_groups, read_stored
from agentrl.runs.records import Decode

# These keep the file of a long run small enough for a browser.
MAX_DETAILED_EPISODES = 2000
MAX_DETAILED_TOKENS = 300_000  # sampled in those episodes
LATEST_SHARE = 0.5  # of those two, for the run's last training steps
CACHED_TOKEN_PAIRS = 100_000

MAX_CONTEXT_CHARS = 20_000  # of a prompt or an observation
LOGPROB_DECIMALS = 3
MAX_TOKENS_PER_CHARACTER = 4  # a character has up to 4 bytes in UTF-8, and each may be a token


class _PathSpan(NamedTuple):
    """A step on an episode's path through its group's tree: one sampled token, or all the context before a reply."""

    key: Hashable  # its token ids. Episodes share a node of the tree for as long as their keys are equal.
    text_number: int
    logprob: float | None  # None for context


class _EpisodePath(NamedTuple):
    stored: StoredEpisode
    branch: int  # from 0
    spans: list[_PathSpan]


def viewers() -> dict[str, Viewer]:
    return {name: application.viewer for name, application in applications().items() if application.viewer}


def _token_texts(ids: tuple[int, ...], decode: Decode) -> Iterator[str]:
    """Each token's text. A character that spans several tokens goes with the last of them."""
    start = 0  # a token is decoded together with the one before, or it might lose its leading space
    shown = 0  # the tokens before this index have given their text
    for end in range(1, len(ids) + 1):
        text = decode(ids[start:end])
        ends_inside_character = text.endswith("\ufffd")
        if ends_inside_character and end < len(ids) and end - shown < MAX_TOKENS_PER_CHARACTER:
            yield ""
            continue

        shown_text = decode(ids[start:shown])
        yield text[common_prefix(shown_text, text) :]
        start = shown
        shown = end


def _spans(episode: Episode, decode: Decode, texts: PageTexts) -> list[_PathSpan]:
    spans = []
    previous_turn_end = 0
    for turn in episode.turns:
        context_ids = turn.prompt_ids[previous_turn_end:]
        context = decode(context_ids)
        if len(context) > MAX_CONTEXT_CHARS:
            context = f"[{len(context) - MAX_CONTEXT_CHARS:,} characters left out] {context[-MAX_CONTEXT_CHARS:]}"
        spans.append(_PathSpan(context_ids, texts.add(context), None))

        token_texts = _token_texts(turn.output_ids, decode)
        for token, text, logprob in zip(turn.output_ids, token_texts, turn.logprobs, strict=True):
            spans.append(_PathSpan(token, texts.add(text), round(logprob, LOGPROB_DECIMALS)))
        previous_turn_end = len(turn.prompt_ids) + len(turn.output_ids)
    return spans


def _path_end(path: _EpisodePath, texts: PageTexts) -> Json:
    """What the tree shows where a branch ends. Only the last one has its episode's score."""
    stored, line = path.stored, path.stored.line
    count = len(stored.branches)
    end: Json = {"id": stored.id, "branch": path.branch + 1, "branches": count}
    end |= {"stop": stored.branch_stops[path.branch], "aid": aid(stored)}
    if end["branch"] < count:
        return end

    end |= {"reward": line["reward"], "advantage": line["advantage"]}
    end["rewards"] = [[texts.add(term), value] for term, value in line["rewards"].items()]
    end["views"] = {}
    for name, viewer in viewers().items():
        view = viewer.episode_data(line.get("state", {}), texts)
        if view:
            end["views"][name] = view
    return end


def _tree_node(paths: Sequence[_EpisodePath], start: int, texts: PageTexts) -> Json:
    """The spans that all `paths` share from index `start` on, with the episodes that end there and the branches."""
    first = paths[0].spans
    end = start
    while all(end < len(path.spans) and path.spans[end].key == first[end].key for path in paths):
        end += 1

    episode_ends = []
    branches: dict[Hashable, list[_EpisodePath]] = {}
    for path in paths:
        if end == len(path.spans):
            episode_ends.append(_path_end(path, texts))
        else:
            branches.setdefault(path.spans[end].key, []).append(path)

    return {
        "tokens": [[span.text_number, span.logprob] for span in first[start:end]],
        "count": len({path.stored.id for path in paths}),  # an agent's episode may have several paths
        "ends": episode_ends,
        "branches": [_tree_node(branch, end, texts) for branch in branches.values()],
    }


def group_tree(group: Sequence[StoredEpisode], decode: Decode, texts: PageTexts) -> Json:
    """The root of the tree of a group's episodes."""
    paths = []
    for stored in group:
        for number, branch in enumerate(stored.episode.branches):
            paths.append(_EpisodePath(stored, number, _spans(branch, decode, texts)))
    return _tree_node(paths, 0, texts)


class _Forest:
    """Trees by group id, and how much of the budget they take."""

    def __init__(self, selection: Selection, decode: Decode, texts: PageTexts) -> None:
        self.trees: dict[str, Json] = {}
        self._selection = selection
        self._decode = functools.lru_cache(CACHED_TOKEN_PAIRS)(decode)
        self._texts = texts
        self._episodes = 0
        self._tokens = 0

    def is_full(self, share: float) -> bool:
        return self._episodes >= share * MAX_DETAILED_EPISODES or self._tokens >= share * MAX_DETAILED_TOKENS

    def add(self, path: Path, share: float) -> None:
        """Adds a file's selected groups, up to that share of the budget. Those with unequal rewards come first."""
        if self.is_full(share):
            return
        for group in sorted(in_groups(read_stored(path)), key=_has_equal_rewards):
            if self.is_full(share):
                return
            if any(map(self._selection.matches, group)):
                self.trees[group[0].group_id] = group_tree(group, self._decode, self._texts)
                self._episodes += len(group)
                self._tokens += sum(len(turn.output_ids) for stored in group for turn in stored.episode.all_turns)


def _has_equal_rewards(group: Sequence[StoredEpisode]) -> bool:
    return len({stored.line["reward"] for stored in group}) == 1


def trees_within_budget(run: Path, selection: Selection, decode: Decode, texts: PageTexts) -> dict[str, Json]:
    """By group id: the groups of the last training steps, and a sample that is spread over the rest of the run."""
    forest = _Forest(selection, decode, texts)
    files = selection.files(run)
    steps = [path for path in files if path.name.startswith("train")]
    while steps and not forest.is_full(LATEST_SHARE):
        files.remove(steps[-1])
        forest.add(steps.pop(), LATEST_SHARE)
    for number, path in enumerate(files, 1):
        forest.add(path, LATEST_SHARE + (1 - LATEST_SHARE) * number / len(files))
    return forest.trees
