"""Makes a store of tiny tokens for many rows, and times opening and streaming it.

`edits` runs this file in each checkout, so it uses only what all of them have.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from numcodecs import CRC32C

import tapjepa
from tapjepa.commands.cli import app
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.store.editing import open_for_writing, record_sources
from tapjepa.core.store.request import Request
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work

try:
    from tapjepa.probe.training.token_stream import TokenStream
except ImportError:
    from tapjepa.probe.stream import TokenStream

BATCH_CLIPS, STREAMED_CLIPS = 128, 64_000


def make(folder: Path, root: Path, *flags: str) -> None:
    """One video is really extracted, and the other clips are zeros that no disk is waited for."""
    sample = root.with_name(f"{root.name}-sample")
    inputs = [f"--data={folder}", f"--annotations={folder / 'sample'}", f"--work={sample}"]
    app(["extract", *inputs, *flags], standalone_mode=False)
    real = TokenStore(Work.open(sample))
    request = Request(real.work.recipe, read_annotations(folder))
    store = open_for_writing(root, request, [folder], real.layout, real.fingerprint)
    filmed = real.header.videos["filmed"].origin
    others = {v: filmed.model_copy(update={"content_id": v}) for v in request.annotations.video_ids}
    record_sources(store, others | {"filmed": filmed}, ())
    codes = bytes(real.layout.dtype.itemsize - real.layout.provenance.itemsize)
    for clip in request.clips({}):
        record = codes + real.layout.provenance_bytes(clip, 1, [0] * 2, 0, False).tobytes()
        store.chunk_path(clip).write_bytes(record + CRC32C.checksum(record).to_bytes(4, "little"))
    # Or the writing would go on during the timings.
    os.sync()


def time_reading(root: Path) -> None:
    dataset, started = tapjepa.TokenDataset, time.perf_counter()
    dataset(root, "train")[0]
    opened = time.perf_counter() - started
    store = TokenStore(Work.open(root))
    clips = store.stored_clips()
    order = np.random.default_rng(0).permutation(len(clips))[:STREAMED_CLIPS]
    batches = [[clips[n] for n in some] for some in order.reshape(-1, BATCH_CLIPS)]
    started = time.perf_counter()
    for _ in TokenStream(store, torch.device("cpu"), BATCH_CLIPS, keep=False).batches(batches):
        pass
    rate = STREAMED_CLIPS / (time.perf_counter() - started)
    print(json.dumps({"open, s": opened, "stream, clips/s": rate}))


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(Path(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:])
    else:
        time_reading(Path(sys.argv[2]))
