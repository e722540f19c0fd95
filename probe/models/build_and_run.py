"""Making, saving and averaging a run's probes, and running them on stored records."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tapjepa.core.arrays import Floats
from tapjepa.core.data.labels import split_codes
from tapjepa.core.errors import DamageError, TapJepaError
from tapjepa.core.nn.codec import decode, pool
from tapjepa.core.nn.devices import DTYPES, fastest_attention, has_bf16, require_precision
from tapjepa.core.scoring.objectives import objective_for
from tapjepa.core.system.files import write_bytes
from tapjepa.core.system.processes import memory_bytes
from tapjepa.probe.models.attentive import AttentiveProbe, weighted_means
from tapjepa.probe.models.gpu_memory import CPU_TOKENS, Budget, MicroBatch
from tapjepa.probe.models.own_module import import_probe_class
from tapjepa.probe.models.shape import ProbeShape
from tapjepa.probe.models.simple import SimpleProbe

OurProbe = AttentiveProbe | SimpleProbe

NARROWEST_MIXED_ON_CPU = 128
"""Below this width bf16 saves a CPU under a fifth of its time, so fp32 is kept."""


class ProbeRunner:
    """Builds, saves, loads and runs a run's probes, in training, scoring and prediction.

    `untrusted` are the folders from which a user's own probe may not be imported.
    """

    def __init__(
        self, shape: ProbeShape, device: torch.device, untrusted: Sequence[Path] = ()
    ) -> None:
        self.shape, self.device, settings = shape, device, shape.recipe.probe
        self.objective = objective_for(shape.recipe.train.loss, shape.classes)
        self.own_class = import_probe_class(settings.module, untrusted) if settings.module else None
        self.precision = self._choose_precision()
        self._parts_of_actions: Tensor | None = None
        if settings.action_head == "composed":
            if not shape.classes.pairs:
                raise TapJepaError("probe.action_head=composed needs verbs and nouns.")
            self._parts_of_actions = torch.from_numpy(self._part_columns()).to(device)

    def _choose_precision(self) -> str:
        setting = self.shape.recipe.train.precision
        if setting != "auto":
            require_precision(setting, self.device, "train.precision")
            return setting
        if self.device.type == "cuda":
            return "bf16" if has_bf16(self.device) else "fp16"
        pays = self.shape.width >= NARROWEST_MIXED_ON_CPU and has_bf16(self.device)
        return "bf16" if pays else "fp32"

    def _part_columns(self) -> np.ndarray:
        """[2, action]: the columns of each action's verb and noun."""
        classes = self.shape.classes
        verbs, nouns = split_codes(classes.labels["action"])
        return np.stack([verbs, nouns + classes.spans["noun"].start])

    @property
    def is_random(self) -> bool:
        """Whether the probes may draw from torch's generators as they train."""
        return bool(self.own_class or self.shape.recipe.probe.dropout)

    def new_probe(self, seed: int) -> nn.Module:
        """A probe on the device, with its initial weights."""
        if self.own_class:
            return self._own_probe(self.own_class, seed).to(self.device)
        probe = self._blank_probe(torch.device("cpu"))
        probe.initialise(torch.Generator().manual_seed(seed), torch.from_numpy(self._first_bias()))
        return probe.to(self.device)

    def _own_probe(self, own_class: type[nn.Module], seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                return own_class(self.shape.stored.width, self.shape.sizes)
            except TypeError as error:
                raise TapJepaError(
                    f"Cannot build {own_class.__name__}(token_width, sizes): {error}."
                ) from error

    def _blank_probe(self, device: torch.device) -> OurProbe:
        kind = SimpleProbe if self.shape.is_simple else AttentiveProbe
        with torch.device("meta"):
            probe = kind(self.shape.recipe.probe, self.shape.stored.width, self.shape.sizes)
        return probe.to_empty(device=device)

    def _first_bias(self) -> Floats:
        classes, bias = self.shape.classes, self.objective.first_bias()
        if self._parts_of_actions is not None:
            bias[classes.spans["action"]] -= bias[self._part_columns()].sum(axis=0)
        return np.concatenate([bias, self.shape.outputs.scan_bias()])

    def probe_bytes(self, probe: nn.Module) -> bytes:
        """A probe as a safetensors file: ours in fp16, and a user's own exactly as it is."""
        dtype = None if self.own_class else torch.float16
        state = probe.state_dict()
        return safetensors.torch.save(
            {name: t.to("cpu", dtype, copy=True).contiguous() for name, t in state.items()}
        )

    def load_probe(self, path: Path) -> nn.Module:
        """A saved probe on the device, ready to score."""
        probe = self.new_probe(0) if self.own_class else self._blank_probe(self.device)
        try:
            weights = safetensors.torch.load_file(path)
            probe.load_state_dict(weights)
        except (OSError, safetensors.SafetensorError, RuntimeError) as error:
            raise DamageError(f"{path} is missing, damaged or of another probe: {error}") from None
        if any(tensor.isnan().any() for tensor in weights.values()):
            raise DamageError(f"{path} is damaged: some of its weights are not numbers.")
        return probe.eval()

    @property
    def device_bytes(self) -> int:
        """The device's total memory. Free memory varies, and a resumed run must choose alike."""
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        return memory_bytes()

    @cached_property
    def parameters(self) -> int:
        """The number of one probe's parameters."""
        if self.own_class:
            return sum(p.numel() for p in self._own_probe(self.own_class, 0).parameters())
        return self.shape.parameters

    def budget(self, batch_clips: int) -> Budget:
        """The memory that these probes take, with batches of this size."""
        return Budget(self.shape, self.parameters, batch_clips, self.precision != "fp32")

    def micro_batch(self, replicas: int, batch_clips: int, tokens: int) -> MicroBatch:
        """How many clips of this many tokens to run together, beside the replicas' state."""
        micro = self.budget(batch_clips).micro_batch(replicas, tokens, self.device_bytes)
        if self.device.type == "cpu" and not self.shape.shares_attention:
            micro = micro.at_most(CPU_TOKENS // tokens)
        return micro.at_most(batch_clips)

    def autocast(self) -> torch.autocast:
        """The context in which probes multiply in their precision."""
        is_mixed = self.precision != "fp32"
        dtype = DTYPES[self.precision] if is_mixed else None
        return torch.autocast(self.device.type, dtype, enabled=is_mixed)

    def tokens(self, records: Tensor, kept: Tensor | None = None) -> Tensor:
        """Records as bytes [B, bytes] give the tokens [B, N, D] that a probe sees.

        Under token dropout, `kept` [B, N] says which tokens are kept.
        """
        tokens, seen = pool(decode(records, self.shape.stored), self.shape.pooled), self.shape.seen
        tokens = tokens[:, seen.start : seen.stop].contiguous()
        if kept is None:
            return tokens
        return tokens[torch.arange(len(tokens), device=self.device)[:, None], kept]

    def shared_means(
        self, probes: Sequence[nn.Module], records: Tensor, kept: Tensor | None = None
    ) -> list[Tensor]:
        """Each probe's attention-weighted means of the tokens. Needs `shape.shares_attention`.

        The tokens are decoded and normalised once, and multiplied with all the probes' queries in
        one product.
        """
        # Replicas that were begun on different machines may have whitenings that differ.
        groups: dict[int, list[OurProbe]] = defaultdict(list)
        for probe in cast(Sequence[OurProbe], probes):
            groups[probe.whitening.identity if isinstance(probe, SimpleProbe) else 0].append(probe)
        means: dict[nn.Module, Tensor] = {}
        for group in groups.values():
            together = self._weighted_means(group, records, kept)
            means.update(zip(group, together.chunk(len(group), dim=1), strict=True))
        return [means[probe] for probe in probes]

    def _weighted_means(
        self, probes: list[OurProbe], records: Tensor, kept: Tensor | None
    ) -> Tensor:
        queries, size = torch.cat([probe.folded_queries() for probe in probes]), len(records)
        if self.device.type == "cpu":
            size = max(1, CPU_TOKENS // self.shape.stored.tokens)
        means = []
        for start in range(0, len(records), size):
            some = slice(start, start + size)
            tokens = self.tokens(records[some], None if kept is None else kept[some])
            if isinstance(probes[0], SimpleProbe):
                tokens = probes[0].whitening(tokens)
            means.append(weighted_means(tokens, queries))
        return torch.cat(means)

    def logits_from_means(self, probe: nn.Module, means: Tensor) -> Tensor:
        """A probe's logits, from its result of `shared_means`."""
        return self._composed(cast(OurProbe, probe).from_means(means))

    def logits(self, probe: nn.Module, tokens: Tensor, recompute: bool = False) -> Tensor:
        """Tokens [B, N, D] give fp32 logits [B, sum(sizes)]."""
        logits: Tensor = probe(tokens) if self.own_class else probe(tokens, recompute)
        wanted = (len(tokens), sum(self.shape.sizes))
        if not isinstance(logits, Tensor) or logits.shape != wanted:
            given = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise TapJepaError(
                f"A probe must give logits [B, sum(sizes)], here {list(wanted)}, not {given}."
            )
        return self._composed(logits.float())

    def _composed(self, logits: Tensor) -> Tensor:
        """With a composed head, each action also gets its verb's and its noun's logits."""
        if self._parts_of_actions is None:
            return logits
        actions = self.shape.classes.spans["action"]
        from_parts = sum(logits.index_select(1, columns) for columns in self._parts_of_actions)
        composed = logits[:, actions] + from_parts
        return torch.cat([logits[:, : actions.start], composed, logits[:, actions.stop :]], dim=1)

    @torch.no_grad()
    def score(self, probes: Sequence[nn.Module], records: Tensor, clips_at_once: int) -> Tensor:
        """The fp16 logits [probe, clip, class], on the device. All probes share one decoding."""
        parts, probes = [], [probe.eval() for probe in probes]
        with fastest_attention(), self.autocast():
            for some in records.split(clips_at_once):
                if self.shape.shares_attention:
                    means = self.shared_means(probes, some)
                    logits = list(map(self.logits_from_means, probes, means, strict=True))
                else:
                    tokens = self.tokens(some)
                    logits = [self.logits(probe, self.private_tokens(tokens)) for probe in probes]
                parts.append(torch.stack(logits).half())
        return torch.cat(parts, dim=1)

    def private_tokens(self, tokens: Tensor) -> Tensor:
        """Tokens that a probe may change in place: a copy, if the probe is a user's own."""
        return tokens.clone() if self.own_class else tokens


def average_probes(paths: Sequence[Path], out: Path) -> None:
    """Write the mean of some saved probes.

    Integer tensors, such as counters, are copied from the last probe.
    """
    last = safetensors.torch.load_file(paths[-1])
    sums = {name: t.double() for name, t in last.items() if t.is_floating_point()}
    for path in paths[:-1]:
        tensors = safetensors.torch.load_file(path)
        for name in sums:
            sums[name] = sums[name] + tensors[name]
    means = {name: (total / len(paths)).to(last[name].dtype) for name, total in sums.items()}
    write_bytes(out, safetensors.torch.save(last | means))
