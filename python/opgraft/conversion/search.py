"""Finds a small set of items that passes a costly test."""

from collections.abc import Callable, Sequence

# Tests that pruning may spend: always this many, and more where the graph is small.
_FEWEST_TESTS = 10
_TESTED_NODES = 1200


def fewest(ranked: Sequence[str], passes: Callable[[Sequence[str]], bool], nodes: int) -> list[str]:
    """All of `ranked` pass together. Earlier items are the likelier ones."""
    low, high = 0, min(2, len(ranked))
    while high < len(ranked) and not passes(ranked[:high]):
        low, high = high, min(2 * high, len(ranked))
    chosen, size = list(ranked[:high]), max((high - low) // 2, 1)
    budget = max(_FEWEST_TESTS, _TESTED_NODES // max(nodes, 1))
    # Leave out ever shorter runs, the least likely first.
    while size and budget:
        end = len(chosen)
        while end > 0 and budget and len(chosen) > 1:
            start = max(end - size, 0)
            rest, budget = chosen[:start] + chosen[end:], budget - 1
            if rest and passes(rest):
                chosen = rest
            end = start
        size //= 2
    return chosen
