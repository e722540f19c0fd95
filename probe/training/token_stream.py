"""Streaming records from the store to the device, one batch ahead of the step."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, cycle

import torch
from torch import Tensor

from tapjepa.core.arrays import Bytes
from tapjepa.core.data.windows import ClipId
from tapjepa.core.store.tokens import TokenStore


class TokenStream:
    """Reads batches of up to `clips` records. With `keep`, records stay in memory once read."""

    def __init__(self, store: TokenStore, device: torch.device, clips: int, keep: bool) -> None:
        self.store, self.device, self.clips = store, device, clips
        self.waited_seconds = 0.0
        self._kept: dict[ClipId, Bytes] | None = {} if keep else None
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        shape = (clips, store.layout.buffer(0).shape[1])
        pinned = self._copies is not None
        self._buffers = [torch.empty(shape, dtype=torch.uint8, pin_memory=pinned) for _ in range(2)]
        self._readers = store.reading_threads()

    def batches(self, batches: Iterable[Sequence[ClipId]]) -> Iterator[Tensor]:
        """Each batch's records [clips, bytes] on the device, valid until the next is asked for."""
        buffers, ahead = cycle(self._buffers), None
        with ThreadPoolExecutor(self._readers) as readers:
            for clips in chain(batches, [None]):
                ready, ahead = ahead, None
                if clips is not None:
                    buffer = next(buffers)[: len(clips)]
                    wanted = list(zip(clips, buffer.numpy(), strict=True))
                    parts = (wanted[first :: self._readers] for first in range(self._readers))
                    ahead = buffer, [readers.submit(self._read, part) for part in parts]
                if ready:
                    yield self._deliver(*ready)

    def _read(self, wanted: list[tuple[ClipId, Bytes]]) -> None:
        for clip, row in wanted:
            if self._kept is not None and clip in self._kept:
                row[:] = self._kept[clip]
                continue
            self.store.read_into(clip, row)
            if self._kept is not None:
                self._kept[clip] = row.copy()

    def _deliver(self, buffer: Tensor, reads: list[Future[None]]) -> Tensor:
        started = time.perf_counter()
        for read in reads:
            read.result()
        self.waited_seconds += time.perf_counter() - started
        if self._copies is None:
            return buffer
        with torch.cuda.stream(self._copies):
            records = buffer.to(self.device, non_blocking=True)
        # This waits for the copy alone. The steps that are already queued run meanwhile.
        self._copies.synchronize()
        records.record_stream(torch.cuda.current_stream(self.device))
        return records
