"""A progress bar on standard error."""

import math
import sys
import threading
import time

_WIDTH = 30
_PERIOD_S = 0.1


class Bar:
    """It shows only on a terminal."""

    def __init__(self, total: int, is_wanted: bool) -> None:
        self._is_shown = is_wanted and total > 0 and sys.stderr is not None and sys.stderr.isatty()
        self._total, self._done = total, 0
        self._began, self._drawn = time.monotonic(), -math.inf
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        if not self._is_shown:
            return
        with self._lock:
            self._done = min(self._done + count, self._total)
            if (now := time.monotonic()) - self._drawn >= _PERIOD_S:
                self._drawn = now
                bar = ("#" * (_WIDTH * self._done // self._total)).ljust(_WIDTH, "-")
                rate = self._done / max(now - self._began, 1e-3) / 2**20
                self._draw(f"{bar} {self._done >> 20:,}/{self._total >> 20:,} MiB  {rate:,.0f} MiB/s")

    def close(self) -> None:
        if self._is_shown:
            self._draw("")

    def _draw(self, text: str) -> None:
        print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
