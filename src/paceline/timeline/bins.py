"""Packing whole documents into sequences. A change here changes the samples of stored runs."""

from bisect import bisect_left, insort

import numpy as np

from paceline.timeline.checks import Indices


def best_fit(lengths: Indices, capacity: int) -> Indices:
    """The bin of each length, by best fit decreasing: longest first, each into the fullest bin
    that has room for it. Bins are numbered from 0, and no length may be above `capacity`."""
    longest_first = np.argsort(-lengths, kind="stable")
    rooms: list[int] = []  # the distinct amounts of room that bins have, ascending
    bins_with: dict[int, list[int]] = {}
    chosen, count = [], 0
    for length in lengths[longest_first].tolist():
        if (place := bisect_left(rooms, length)) == len(rooms):
            room, number, count = capacity, count, count + 1
        else:
            room = rooms[place]
            number = bins_with[room].pop()
            if not bins_with[room]:
                del rooms[place], bins_with[room]
        chosen.append(number)
        if (left := room - length) in bins_with:
            bins_with[left].append(number)
        elif left:
            bins_with[left] = [number]
            insort(rooms, left)
    bins = np.empty_like(longest_first)
    bins[longest_first] = chosen
    return bins
