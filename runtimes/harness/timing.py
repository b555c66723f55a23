"""The timing loop."""

from __future__ import annotations

import gc
from time import perf_counter
from typing import Callable, Sequence

MIN_ROUNDS = 6
MAX_RUNS_PER_TURN = 200
TURN_SECONDS = 0.025


def time_once(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return 1000 * (perf_counter() - start)


def interleave(turns: Sequence[Callable[[], list[float]]], seconds: float) -> list[list[list[float]]]:
    """Milliseconds by file, round and run. Files take short turns, so that a change in the machine meets all alike."""
    rounds: list[list[list[float]]] = [[] for _ in turns]
    order = list(range(len(turns)))
    end = perf_counter() + seconds
    gc.disable()
    try:
        while len(rounds[0]) < MIN_ROUNDS or perf_counter() < end:
            for index in order:
                rounds[index].append(turns[index]())
            order.reverse()
    finally:
        gc.enable()
    return rounds


def take_turn(call: Callable[[], object]) -> list[float]:
    # The first run refills the caches that the last turn took. Only a long run can bear that cost unnoticed.
    first = time_once(call)
    if first > 4000 * TURN_SECONDS:
        return [first]
    end = perf_counter() + TURN_SECONDS
    times = [time_once(call)]
    while perf_counter() < end and len(times) < MAX_RUNS_PER_TURN:
        times.append(time_once(call))
    return times
