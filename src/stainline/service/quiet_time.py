"""The time that counts towards `--case-timeout`: only time in which new slides are detectable."""

import time

MAX_POLL_GAP_S = 60.0
"""A longer gap between two polls is an outage, such as a share that hangs."""


def read_clock() -> float:
    """Return seconds on a clock that cannot be set. A value is valid only in this process."""
    return time.monotonic()


class Observation:
    """The present interval without an outage. One thread records; any thread may read."""

    def __init__(self) -> None:
        self._interval: tuple[float, float] | None = None
        self._last_poll_time: float | None = None

    def record_poll(self, completed_round_start: float | None, *, has_problems: bool) -> None:
        """`completed_round_start` is set if this poll completed a round over all watched files."""
        now, interval = read_clock(), self.get_interval()
        if has_problems:
            self._interval = None
        elif interval is None:
            self._interval = (now, float("-inf"))
        elif completed_round_start is not None:
            self._interval = (interval[0], completed_round_start)
        self._last_poll_time = now

    def get_interval(self) -> tuple[float, float] | None:
        """Return the end of the last outage, and the time before which every file has been seen.

        Returns None during an outage.
        """
        last_poll_time = self._last_poll_time
        if last_poll_time is None or read_clock() - last_poll_time > MAX_POLL_GAP_S:
            return None
        return self._interval

    def has_polled(self) -> bool:
        """The first poll covers every reachable file."""
        return self._last_poll_time is not None

    def is_current(self) -> bool:
        """Whether every file has been checked since the last outage."""
        interval = self.get_interval()
        return interval is not None and interval[0] <= interval[1]
