"""Copying a replica's logs to TensorBoard, which is an optional extra."""

import importlib.util

from tapjepa.core.errors import TapJepaError
from tapjepa.core.store.replicas import ReplicaFolder
from tapjepa.probe.training.replica import Replica


class TensorBoardLogs:
    """An epoch listener that writes to a `tensorboard` folder beside each replica's logs."""

    def __init__(self) -> None:
        if not importlib.util.find_spec("tensorboard"):
            raise TapJepaError("--tensorboard needs TensorBoard. Run `pip install tensorboard`.")
        self._written: dict[int, tuple[int, int]] = {}

    def __call__(self, replica: Replica, folder: ReplicaFolder) -> None:
        """Write the entries that are new. After a restart, that is all of them."""
        from torch.utils.tensorboard import SummaryWriter

        events = folder.path / "tensorboard"
        if replica.number not in self._written:
            for stale in events.glob("events.out.tfevents.*"):
                stale.unlink()
        steps, epochs = self._written.get(replica.number, (0, 0))
        with SummaryWriter(events) as writer:
            for step in replica.step_log[steps:]:
                for name, value in step.model_dump(exclude={"step"}, exclude_none=True).items():
                    writer.add_scalar(f"step/{name}", value, step.step)
            for entry in replica.epoch_log[epochs:]:
                for name, figures in (("mt5r", entry.mt5r), ("top1", entry.top1)):
                    for field, value in figures.items():
                        writer.add_scalar(f"held_out/{field}_{name}", value, entry.epoch)
        self._written[replica.number] = len(replica.step_log), len(replica.epoch_log)
