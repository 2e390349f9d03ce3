"""Splits sequences into groups that are worth padding to one length."""

from collections.abc import Sequence


def group_by_length(lengths: Sequence[int], max_tokens: int, group_cost: int) -> list[list[int]]:
    """Groups of indices, each with its longest first.

    Padded, a group has at most `max_tokens`, unless it is one sequence. Its padding stays within
    `group_cost`, which is what running one more group costs, in tokens.
    """
    groups: list[list[int]] = []
    longest = padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        padding += longest - lengths[index]
        if groups and padding <= group_cost and longest * (len(groups[-1]) + 1) <= max_tokens:
            groups[-1].append(index)
        else:
            groups.append([index])
            longest, padding = lengths[index], 0
    return groups
