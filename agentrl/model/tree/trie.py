"""The tree of the distinct prefixes of some rows of tokens: a trie, stored as flat arrays.

The rows `A B C`, `A B D E` and `A F` have nine tokens, but only six distinct prefixes. Each is one node:

    A ─┬─ B ─┬─ C              node     0  1  2  3  4  5
       │     └─ D ─── E        token    A  B  C  D  E  F
       └─ F                    depth    0  1  2  2  3  1
                               end      6  5  3  5  5  6

Nodes are numbered in depth-first order, so the subtree of node j is the nodes from j up to, but not including, end[j].
That makes ancestry a comparison of numbers: node i is j or one of its descendants exactly if j <= i < end[j].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Ids = tuple[int, ...]


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest prefix that two sequences share."""
    # A binary search, since slices are compared far faster than their items one by one.
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class SortedRow(NamedTuple):
    """A row's place in a depth-first walk of the tree."""

    row: int  # its index among the rows as they were given
    shared: int  # how many of its first tokens an earlier row of the walk has too


def depth_first(rows: Sequence[Any]) -> Iterator[SortedRow]:
    """The rows in sorted order, which is the order in which a depth-first walk of their tree meets them.

    Sorting puts rows with a common prefix side by side, so no earlier row shares more with a row than the last one.
    """
    previous: Ids = ()
    for index in sorted(range(len(rows)), key=rows.__getitem__):
        yield SortedRow(index, common_prefix(previous, rows[index]))
        previous = rows[index]


@dataclass(frozen=True)
class Tree:
    """A trie of tokens, with its nodes in depth-first order. Its length is the number of nodes."""

    tokens: np.ndarray  # [nodes]: each node's token id
    depth: np.ndarray  # [nodes]: its position in the rows that pass through it, and so its position id
    end: np.ndarray  # [nodes]: the first node after its subtree
    paths: list[np.ndarray]  # for each row, [row length]: the node of each of its tokens

    @classmethod
    def of(cls, rows: Sequence[Ids]) -> "Tree":
        """Build the tree of some rows, none of which is empty."""
        tokens: list[int] = []
        depth: list[int] = []
        path = np.empty(0, np.int64)
        paths = [path] * len(rows)
        for index, shared in depth_first(rows):
            # The row follows the last row's path as far as they agree, and then grows a branch of new nodes.
            new_tokens = rows[index][shared:]
            new_nodes = len(tokens) + np.arange(len(new_tokens))
            path = np.concatenate([path[:shared], new_nodes])
            paths[index] = path
            tokens.extend(new_tokens)
            depth.extend(range(shared, shared + len(new_tokens)))

        # A node's subtree ends after the last node of any path through it.
        end = np.zeros(len(tokens), np.int64)
        for path in paths:
            end[path] = np.maximum(end[path], path[-1] + 1)
        return cls(np.array(tokens), np.array(depth), end, paths)

    def __len__(self) -> int:
        return len(self.tokens)


def count_distinct_tokens(rows: Sequence[Sequence[int]]) -> int:
    """The number of nodes in the rows' tree, without building it."""
    return sum(len(rows[index]) - shared for index, shared in depth_first(rows))
