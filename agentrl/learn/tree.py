"""The tree of distinct prefixes of some rows of tokens.

Sorting the rows puts those with a common prefix side by side. Numbering each row's new tokens in turn then gives the
trie in depth-first order, where node j is an ancestor of node i exactly if j <= i < end[j].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

Ids = tuple[int, ...]


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _in_order(rows: Sequence[Ids]) -> Iterator[tuple[int, int]]:
    """Each row's index in sorted order, and how many tokens it shares with the row before."""
    previous: Ids = ()
    for index in sorted(range(len(rows)), key=rows.__getitem__):
        yield index, common_prefix(previous, rows[index])
        previous = rows[index]


@dataclass(frozen=True)
class Tree:
    tokens: np.ndarray
    depth: np.ndarray  # a node's position in its rows
    end: np.ndarray  # the first node after its subtree
    paths: list[np.ndarray]  # each row's nodes

    @classmethod
    def of(cls, rows: Sequence[Ids]) -> "Tree":
        tokens: list[int] = []
        depth: list[int] = []
        path = np.empty(0, np.int64)
        paths = [path] * len(rows)
        for index, shared in _in_order(rows):
            new = rows[index][shared:]
            path = paths[index] = np.concatenate([path[:shared], len(tokens) + np.arange(len(new))])
            tokens += new
            depth += range(shared, shared + len(new))
        end = np.zeros(len(tokens), np.int64)
        for path in paths:
            end[path] = np.maximum(end[path], path[-1] + 1)
        return cls(np.array(tokens), np.array(depth), end, paths)

    def __len__(self) -> int:
        return len(self.tokens)


def split(rows: Sequence[Ids], budget: int) -> list[list[int]]:
    """The rows' indices, by subtree of at most `budget` nodes. A longer row stands alone."""
    parts: list[list[int]] = []
    size = 0
    for index, shared in _in_order(rows):
        new = len(rows[index]) - shared
        if parts and (size + new <= budget or not new):
            parts[-1].append(index)
            size += new
        else:
            parts.append([index])
            size = len(rows[index])
    return parts
