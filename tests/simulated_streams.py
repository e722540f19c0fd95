"""What is ordered before what on the simulated GPU: its streams, events and copies in flight.

Kernels compute at once, but count as finished only when they have been waited for. Each takes the
next tick of its stream, and each stream knows the ticks of others that it is ordered after.
"""

import threading
import warnings
import weakref
from contextlib import contextmanager

import torch


class RaceError(RuntimeError):
    """Memory was used while a real card might still have been reading or writing it."""


class Stream:
    """Stands in for `torch.cuda.Stream`."""

    def __init__(self, timeline, index):
        self.device = torch.device("cuda", index)
        self.timeline, self.after, self.finished = timeline, {self: 0}, 0
        self.freed = []

    def follows(self, other, tick):
        return tick <= max(other.finished, self.after.get(other, 0))

    def wait_event(self, event):
        for stream, tick in event.after.items():
            self.after[stream] = max(tick, self.after.get(stream, 0))

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event(self.timeline)
        event.record(self)
        return event

    def synchronize(self):
        self.timeline.wait("Stream.synchronize", self.after)

    def is_capturing(self):
        return False

    def __enter__(self):
        thread = self.timeline.thread
        thread.entered.append((self, thread.card))
        thread.card = self.device.index
        return self

    def __exit__(self, *_):
        _, self.timeline.thread.card = self.timeline.thread.entered.pop()


class Event:
    """Stands in for `torch.cuda.Event`."""

    def __init__(self, timeline):
        self.timeline, self.after = timeline, {}

    def record(self, stream=None):
        self.after = dict((stream or self.timeline.current).after)

    def wait(self, stream=None):
        (stream or self.timeline.current).wait_event(self)

    def query(self):
        return all(tick <= stream.finished for stream, tick in self.after.items())

    def synchronize(self):
        self.timeline.wait("Event.synchronize", self.after)


class Allocation:
    """The history of one storage on the device: its last write, and each stream's last use."""

    def __init__(self, owner):
        self.owner, self.recorded = owner, {owner}
        self.written, self.used = {}, {}

    def release(self):
        # torch gives the memory straight back to its own stream, unless `record_stream` was called.
        unknown = set(self.used) - self.recorded
        self.owner.freed += [(stream, self.used[stream]) for stream in unknown]


class _ThreadState(threading.local):
    """A thread's current card, and each stream that it has entered with the card it came from."""

    def __init__(self):
        self.card, self.entered = 0, []


class Timeline:
    """The streams of a machine's cards. `waits` names each operation that has blocked the host."""

    def __init__(self, cards):
        self.streams, self.waits, self.debug_mode = [], [], 0
        self.thread, self.lock = _ThreadState(), threading.RLock()
        self.defaults = [Stream(self, index) for index in range(cards)]
        self.streams += self.defaults
        self._uploads, self._downloads = [], []

    def index(self, device=None):
        """The number of the card that `device` names. Without a number it is the current card."""
        if isinstance(device, str | torch.device):
            device = torch.device(device).index
        if device is None:
            return self.thread.card
        if device >= len(self.defaults):
            raise RuntimeError(f"CUDA error: invalid device ordinal {device}")
        return device

    def set_device(self, device):
        self.thread.card = self.index(device)

    @contextmanager
    def on_device(self, device):
        before = self.thread.card
        self.set_device(device)
        try:
            yield
        finally:
            self.thread.card = before

    @property
    def current(self):
        return self.current_stream()

    def current_stream(self, device=None):
        index = self.index(device)
        entered = [stream for stream, _ in self.thread.entered if stream.device.index == index]
        return entered[-1] if entered else self.defaults[index]

    def new_stream(self, device=None):
        self.streams.append(Stream(self, self.index(device)))
        return self.streams[-1]

    @contextmanager
    def on(self, stream):
        with stream or self.current:
            yield

    def allocation(self, storage):
        """The history of a storage, which starts when it is first seen."""
        if not hasattr(storage, "allocation"):
            stream = self.current
            in_use = [use for use in stream.freed if not stream.follows(*use)]
            stream.freed = []
            if in_use:
                raise RaceError(
                    "A tensor was freed while another stream may still use it, and its memory "
                    "could be given out here. Call record_stream on it."
                )
            storage.allocation = Allocation(stream)
            weakref.finalize(storage, storage.allocation.release)
        return storage.allocation

    def launch(self, name, read, written):
        """Queue a kernel over these storages on the current stream."""
        stream = self.current
        stream.after[stream] += 1
        for storages, writes in ((read, False), (written, True)):
            for allocation in map(self.allocation, storages):
                rivals = allocation.used if writes else allocation.written
                if not all(stream.follows(*rival) for rival in rivals.items()):
                    raise RaceError(f"{name} does not wait for another stream's work on its data.")
                allocation.used[stream] = stream.after[stream]
                if writes:
                    allocation.written = {stream: stream.after[stream]}

    def begin_upload(self, pinned):
        """The kernel just launched reads this host tensor, which must not change until it ends."""
        self._uploads.append((self.current.record_event(), pinned, _bytes(pinned)))

    def begin_download(self, pinned):
        """The kernel just launched writes this host tensor, which holds rubbish until it ends."""
        self._downloads.append((self.current.record_event(), pinned, pinned.clone()))
        pinned.data.copy_(torch.tensor(torch.nan) if pinned.is_floating_point() else ~pinned)

    def require_landed(self, name, tensors):
        """Refuse work on the host that uses the target of a copy in flight."""
        for _, pinned, _ in list(self._downloads):
            if any(_overlap(pinned, tensor) for tensor in tensors):
                raise RaceError(f"{name} uses a copy to the host that was not waited for.")

    def block(self, name):
        """Note an operation that holds up the host."""
        self.waits.append(name)
        if self.debug_mode == 2:
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")
        if self.debug_mode == 1:
            warnings.warn(f"called a synchronizing CUDA operation: {name}", stacklevel=2)

    def wait(self, name, ticks):
        """Block the host until these ticks have finished."""
        self.block(name)
        self.finish(ticks)

    def synchronize(self, device=None):
        """Block the host until one card has finished its work."""
        index = self.index(device)
        ticks = {s: tick for s, tick in self.everything().items() if s.device.index == index}
        self.wait("synchronize", ticks)

    def everything(self):
        return {stream: stream.after[stream] for stream in self.streams}

    def finish(self, ticks):
        with self.lock:
            for stream, tick in ticks.items():
                stream.finished = max(stream.finished, tick)
            for pinned, values in _take_finished(self._downloads):
                with torch.inference_mode():
                    pinned.copy_(values)
            if any(_bytes(pinned) != sent for pinned, sent in _take_finished(self._uploads)):
                raise RaceError("A pinned buffer changed before its copy had been waited for.")


def _take_finished(copies):
    finished = [copy[1:] for copy in copies if copy[0].query()]
    copies[:] = [copy for copy in copies if not copy[0].query()]
    return finished


def _bytes(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _overlap(a, b):
    if a.untyped_storage() is not b.untyped_storage() or not (a.numel() and b.numel()):
        return False
    (a_start, a_stop), (b_start, b_stop) = _span(a), _span(b)
    return a_start < b_stop and b_start < a_stop


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
