"""Shuffled reads from the page cache; and the trainer's waiting time and memory."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import zarr
from torch.utils.data import DataLoader

from benchmarks.harness import Row, Setup, command_cost
from benchmarks.stores import random_store
from tapjepa import TokenDataset
from tapjepa.core.nn.codec import decode
from tapjepa.core.recipe_files import load_recipe
from tapjepa.core.store.replicas import EpochEntry
from tapjepa.core.store.runs import open_runs
from tapjepa.core.store.tokens import TokenStore
from tapjepa.probe.training.timing import seconds_of
from tapjepa.probe.training.token_stream import TokenStream

CPU, WIDTH, BATCH = torch.device("cpu"), 1664, 16


def read_rates(store: TokenStore) -> Row:
    """Raw reads and zarr get as many threads as the stream has."""
    clips = store.stored_clips()
    clips = [clips[index] for index in np.random.default_rng(0).permutation(len(clips))]
    batches = [clips[start : start + BATCH] for start in range(0, len(clips), BATCH)]
    stream = TokenStream(store, CPU, BATCH, keep=False)
    array, buffer = (
        zarr.open(store.path, mode="r")["train/evaluation"],
        store.layout.buffer(2 * BATCH),
    )

    def read_raw(index: int) -> None:
        with store.chunk_path(clips[index]).open("rb", buffering=0) as file:
            file.readinto(buffer[index % len(buffer)])

    def read_zarr(index: int) -> None:
        array[clips[index].row]

    def decode_stream() -> None:
        for records in stream.batches(batches):
            for record in records.split(1):
                decode(record, store.layout)

    loader = DataLoader(TokenDataset(store.work.root, "train"), batch_size=4, shuffle=True)
    with ThreadPoolExecutor(store.reading_threads()) as threads:
        ways = {
            "stream": lambda: list(stream.batches(batches)),
            "raw": lambda: list(threads.map(read_raw, range(len(clips)))),
            "zarr": lambda: list(threads.map(read_zarr, range(len(clips)))),
            "decoded stream": decode_stream,
            "DataLoader": lambda: sum(1 for _ in loader),
        }
        gigabytes = len(clips) * store.layout.dtype.itemsize / 1e9
        rates = {name: gigabytes / seconds_of(way, CPU, 5) for name, way in ways.items()}
    return {f"{name}, GB/s": round(rate, 1) for name, rate in rates.items()} | {
        "stream / raw": f"{rates['stream'] / rates['raw']:.0%}",
        "stream / zarr": round(rates["stream"] / rates["zarr"], 1),
        "DataLoader / decoded stream": round(rates["DataLoader"] / rates["decoded stream"], 2),
    }


def train(setup: Setup, store: TokenStore, *sets: str) -> Row:
    shutil.rmtree(store.work.run_folder("default"), ignore_errors=True)
    # There is nothing to learn from noise, and at the usual rate a few steps on it diverge.
    common = ("train.epochs=1", "train.learning_rate=1e-6", "probe.replicas=1")
    sets = (f"train.batch_clips={BATCH}", *common, *sets)
    options = [f"--work={store.work.root}", f"--device={setup.device_name}", "--cache-gb=0"]
    cost = command_cost("train-probes", *options, *(f"--set={setting}" for setting in sets))
    (epoch,) = open_runs(store.work.root, ["default"])[0].replica(0).log(EpochEntry)
    waiting = f"{epoch.waited_seconds / epoch.seconds:.1%}"
    return {"waiting": waiting, "peak GB": round(cost.peak_gb, 2)}


def measure(setup: Setup) -> list[Row]:
    def store(name: str, clips: int) -> TokenStore:
        return random_store(setup.scratch / f"{name}-{clips}", load_recipe(name), WIDTH, clips)

    small, large = store("compact", 64), store("compact", 640)
    deep = (large,) if setup.on_gpu else (store("compact", 8), "train.batch_clips=2")
    return [
        {"run": "reading `compact` clips"} | read_rates(large),
        {"run": "reading `full` clips"} | read_rates(store("full", 96)),
        {"run": "training 4 blocks"} | train(setup, *deep),
        {"run": "training 1 block, 64 clips"} | train(setup, small, "probe.blocks=1"),
        {"run": "training 1 block, 640 clips"} | train(setup, large, "probe.blocks=1"),
    ]
