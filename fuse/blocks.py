"""Working through many rows of scores in blocks that fit the processor's cache."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from tapjepa.core.system.processes import cores

BLOCK_NUMBERS = 1 << 19
MAX_THREADS = 8
THREAD_NAME = "fusion"


def in_blocks(work: Callable[[slice], None], rows: int, numbers_a_row: int) -> None:
    """Call `work` on every block of rows."""
    size = max(1, BLOCK_NUMBERS // numbers_a_row)
    if 0 < rows <= size:
        work(slice(0, rows))
    else:
        in_threads(work, (slice(start, start + size) for start in range(0, rows, size)))


def in_threads[T](work: Callable[[T], None], items: Iterable[T]) -> None:
    """Call `work` on every item, in threads, with only a few items queued at a time.

    NumPy releases the GIL, so the threads run side by side. A nested call starts no more threads.
    """
    if threading.current_thread().name.startswith(THREAD_NAME):
        for item in items:
            work(item)
        return
    count = min(cores(), MAX_THREADS)
    running: deque[Future[None]] = deque()
    with ThreadPoolExecutor(count, THREAD_NAME) as threads:
        for item in items:
            running.append(threads.submit(work, item))
            if len(running) > 2 * count:
                running.popleft().result()
        for future in running:
            future.result()
