"""Reading a source in a thread of its own, while the model works."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable


class _Reader[T]:
    """Hands a source's items to `offer`, which is called with `changed` held."""

    def __init__(self, items: Iterable[T], offer: Callable[[T], None]) -> None:
        self.changed = threading.Condition()
        self.is_over = self.is_cancelled = False
        self.error: BaseException | None = None
        # A daemon, because a live source may never give another frame.
        self.thread = threading.Thread(target=self._read, args=(items, offer), daemon=True)

    def _read(self, items: Iterable[T], offer: Callable[[T], None]) -> None:
        try:
            for item in items:
                with self.changed:
                    offer(item)
                    self.changed.notify_all()
                    if self.is_cancelled:
                        return
        except BaseException as error:
            self.error = error
        finally:
            with self.changed:
                self.is_over = True
                self.changed.notify_all()

    def drain(self, waiting: deque[T]) -> Generator[list[T]]:
        """Yield the waiting items whenever there are any; then raise any error of the source."""
        self.thread.start()
        try:
            while True:
                with self.changed:
                    self.changed.wait_for(lambda: waiting or self.is_over)
                    taken = list(waiting)
                    waiting.clear()
                    self.changed.notify_all()
                if not taken:
                    break
                yield taken
        finally:
            with self.changed:
                self.is_cancelled = True
                self.changed.notify_all()
        if self.error:
            raise self.error


def read_ahead[T](items: Iterable[T], most: int) -> Generator[T]:
    """Pass on the items of a finite source, while a thread reads up to `most` items ahead."""
    waiting: deque[T] = deque()

    def offer(item: T) -> None:
        reader.changed.wait_for(lambda: len(waiting) < most or reader.is_cancelled)
        waiting.append(item)

    reader = _Reader(items, offer)
    batches = reader.drain(waiting)
    try:
        for batch in batches:
            yield from batch
    finally:
        batches.close()
        # The source may be used again, so nothing must still be reading it.
        reader.thread.join()


def only_latest[T](
    items: Iterable[T], kind_of: Callable[[T], Hashable], skipped: Callable[[T], None]
) -> Generator[T]:
    """Pass on a source's items without ever holding it up.

    Of the items that wait, only the latest of each kind is kept. The others go to `skipped`.
    """
    waiting: deque[T] = deque()

    def offer(item: T) -> None:
        for place, old in enumerate(waiting):
            if kind_of(old) == kind_of(item):
                skipped(old)
                del waiting[place]
                break
        waiting.append(item)

    for batch in _Reader(items, offer).drain(waiting):
        yield from batch
