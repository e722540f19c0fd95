"""The options of an extraction. None of them changes which frames a clip shows."""

from dataclasses import dataclass

from tapjepa.core.system.processes import DECODE_TIMEOUT_SECONDS, Rank, cores, memory_bytes

WORKER_BYTES = 2_000_000_000
MAX_WORKERS = 32
WHOLE_JOB = Rank()


@dataclass(frozen=True)
class Options:
    """The flags of `extract`."""

    device: str = "auto"
    workers: int | None = None
    compiled: bool | None = None
    use_decord: bool = False
    timeout_seconds: float = DECODE_TIMEOUT_SECONDS
    shard: Rank = WHOLE_JOB
    present_only: bool = False
    redo: frozenset[str] = frozenset()

    @property
    def worker_count(self) -> int:
        """The number of decoding workers. By default, as many as fit beside this process."""
        fitting = min(cores() - 1, memory_bytes() // WORKER_BYTES - 1, MAX_WORKERS)
        return self.workers or max(1, fitting)
