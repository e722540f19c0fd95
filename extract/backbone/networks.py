"""The V-JEPA encoder and predictor: their layers, their rotary positions, and loading them."""

import copy
from collections.abc import Callable, Collection
from typing import Any, cast

import torch
from torch import Tensor, nn

from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.nn.block import Attention, Block, Projection, Rotation
from tapjepa.core.store.layout import PATCH_PIXELS, SLICE_FRAMES
from tapjepa.extract.backbone.architecture import Architecture, Stack
from tapjepa.extract.backbone.catalogue import TAPS
from tapjepa.extract.backbone.checkpoints import Checkpoint
from tapjepa.extract.backbone.int8 import use_int8

PRETRAINING_GRID = 16
EPSILON = 1e-6
PATCH = (3, SLICE_FRAMES, PATCH_PIXELS, PATCH_PIXELS)

Weights = dict[str, Tensor]
RunBlock = Callable[..., Tensor]
"""`Block.forward`, perhaps compiled. One compiled function serves every block of a shape."""


class PatchEmbedding(nn.Module):
    """The patches' embedding: a convolution whose stride is its kernel, as one matrix product."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv3d(PATCH[0], width, PATCH[1:])

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalised pixels [B, T, H, W, 3] give tokens [B, N, D]."""
        batch, frames, height, width, _ = pixels.shape
        patches = pixels.to(self.proj.weight.dtype).reshape(
            *(batch, frames // SLICE_FRAMES, SLICE_FRAMES),
            *(height // PATCH_PIXELS, PATCH_PIXELS, width // PATCH_PIXELS, PATCH_PIXELS, 3),
        )
        rows = patches.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(4).flatten(1, 3)
        return nn.functional.linear(rows, self.proj.weight.flatten(1), self.proj.bias).float()


class Encoder(nn.Module):
    """The vision transformer that turns the observed frames into tokens."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        stack, self.version_2_1 = architecture.encoder, architecture.version_2_1
        self.patch_embed = PatchEmbedding(stack.width)
        self.blocks = _blocks(stack)
        if self.version_2_1:
            self.own_norms = {index + 1: place for place, index in enumerate(TAPS[stack.depth])}
            self.video_mod_embed = _embedding(stack.width)
            self.norms_block = nn.ModuleList(nn.LayerNorm(stack.width, EPSILON) for _ in range(4))
        else:
            self.norm = nn.LayerNorm(stack.width, EPSILON)

    def forward(
        self, pixels: Tensor, rotation: Rotation, run: RunBlock, depths: Collection[int]
    ) -> dict[int, Tensor]:
        """The normalised tokens [B, N, D] after each of these numbers of blocks."""
        x = self.patch_embed(pixels)
        if self.version_2_1:
            x = x + self.video_mod_embed
        tokens = {}
        for depth in range(1, max(depths) + 1):
            x = run(self.blocks[depth - 1], x, rotation)
            if depth in depths:
                tokens[depth] = self._norm_after(depth)(x)
        return tokens

    def _norm_after(self, depth: int) -> nn.Module:
        """The norm that follows a block. Untapped blocks share the norm of the last block."""
        return self.norms_block[self.own_norms.get(depth, -1)] if self.version_2_1 else self.norm


class Predictor(nn.Module):
    """The narrow transformer that predicts the tokens of one future time slice."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        stack, self.version_2_1 = architecture.predictor, architecture.version_2_1
        self.outer_width = outer = architecture.encoder.width
        self.predictor_embed: nn.Module = Projection(outer, stack.width)
        self.read_depths = [architecture.encoder.depth]
        if architecture.joins_taps:
            self.read_depths = [index + 1 for index in TAPS[architecture.encoder.depth]]
            join = Projection(4 * outer, outer)
            self.predictor_embed = nn.Sequential(join, nn.GELU(), self.predictor_embed)
        tokens = (_embedding(stack.width) for _ in range(architecture.mask_tokens))
        self.mask_tokens = nn.ParameterList(tokens)
        if self.version_2_1:
            self.video_mod_embed = _embedding(stack.width)
        self.predictor_blocks = _blocks(stack)
        self.predictor_norm = nn.LayerNorm(stack.width, EPSILON)
        self.predictor_proj = Projection(stack.width, architecture.projection_width)

    def forward(
        self, encoded: dict[int, Tensor], rotation: Rotation, mask_token: int, run: RunBlock
    ) -> Tensor:
        """The predicted tokens [B, N, D], at the positions that follow the observed ones.

        `rotation` covers the observed positions and then the predicted positions.
        """
        context = [encoded[depth] for depth in self.read_depths]
        x = self.predictor_embed(torch.cat(context, dim=-1)).float()
        batch, observed, _ = x.shape
        targets = self.mask_tokens[mask_token].expand(batch, rotation.cos.shape[1] - observed, -1)
        x = torch.cat([x, targets], dim=1)
        if self.version_2_1:
            x = x + self.video_mod_embed
        *earlier, last = self.predictor_blocks
        for block in earlier:
            x = run(block, x, rotation)
        x = self.predictor_norm(run(last, x, rotation, observed))
        weight, bias = (p[-self.outer_width :] for p in self.predictor_proj.parameters())
        return nn.functional.linear(x.to(weight.dtype), weight, bias).float()


class Networks(nn.Module):
    """The encoder and the predictor, under the names that a `Checkpoint` gives their tensors."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.encoder = Encoder(architecture)
        self.predictor = Predictor(architecture)


def _blocks(stack: Stack) -> nn.ModuleList:
    return nn.ModuleList(
        Block(stack.width, stack.hidden, stack.heads, EPSILON) for _ in range(stack.depth)
    )


def _embedding(width: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(1, 1, width))


def slice_rotation(
    times: range,
    grid: tuple[int, int],
    head_width: int,
    version_2_1: bool,
    rescale: bool,
    device: torch.device,
) -> Rotation:
    """The rotary factors for the tokens of these time slices, in time, row, column order."""
    axes = [torch.tensor(times, dtype=torch.float64)]
    for side in grid:
        stretch = (PRETRAINING_GRID - 1) / max(side - 1, 1) if rescale else 1
        axes.append(torch.arange(side, dtype=torch.float64) * stretch)
    positions = torch.cartesian_prod(*axes)

    pairs = head_width // 3 // 2
    channels = torch.arange(2 * pairs, dtype=torch.float64)
    # V-JEPA 2 gives the two channels of a pair different angles. That is no true rotation, but
    # its weights were trained so.
    frequencies = 10000 ** -((channels // 2 if version_2_1 else channels % pairs) / pairs)
    angles = torch.zeros(len(positions), head_width, dtype=torch.float64)
    angles[:, : 6 * pairs] = (positions[:, :, None] * frequencies).flatten(1)

    angles = angles[None, :, None, None, _paired_halves(head_width)]
    signs = torch.tensor([-1, 1]).repeat_interleave(head_width // 2)
    return Rotation(*(x.to(device, torch.float32) for x in (angles.cos(), angles.sin() * signs)))


def _paired_halves(head_width: int) -> Tensor:
    """The order of channels, evens and then odds, that puts Meta's pairs half a head apart.

    Attention is unchanged when q and k share an order, and halves swap faster than neighbours.
    """
    return torch.arange(head_width).view(-1, 2).T.flatten()


def empty_networks(checkpoint: Checkpoint, architecture: Architecture) -> Networks:
    """Networks on the meta device, checked to have exactly the checkpoint's names and shapes."""
    with torch.device("meta"):
        networks = Networks(architecture)
    wanted, found = networks.state_dict(), checkpoint.tensors
    faults = {
        "lacks": [name for name in wanted if name not in found],
        "has the unknown": [name for name in found if name not in wanted],
        "has the misshapen": [
            f"{name} {list(found[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in found and found[name].shape != tensor.shape
        ],
    }
    if phrases := [f"{verb} {first_few(names, most=3)}" for verb, names in faults.items() if names]:
        raise TapJepaError(f"{checkpoint.path} {'; it '.join(phrases)}.")
    return networks


def load_networks(
    checkpoint: Checkpoint,
    architecture: Architecture,
    dtype: torch.dtype,
    device: torch.device,
    encoder_blocks: int | None = None,
    int8: bool = False,
) -> Networks:
    """Networks with their weights loaded: the matrix products' in `dtype`, and the rest in fp32.

    With `encoder_blocks`, the later blocks and the predictor stay empty. With `int8`, the encoder's
    and the predictor's blocks multiply in int8.
    """
    networks = empty_networks(checkpoint, architecture)
    weights, outside_blocks = _by_block(networks, checkpoint)
    blocks = list(weights)
    if encoder_blocks:
        blocks = blocks[:encoder_blocks]
        outside_blocks = {n: t for n, t in outside_blocks.items() if n.startswith("encoder.")}
    _load(networks, outside_blocks, dtype, device)
    for block in blocks:
        _load(block, weights[block], torch.float32 if int8 else dtype, device)
        if int8:
            use_int8(block, dtype)
    return networks


def stream_networks(
    checkpoint: Checkpoint,
    architecture: Architecture,
    dtype: torch.dtype,
    device: torch.device,
    run: RunBlock,
) -> tuple[Networks, RunBlock]:
    """Networks whose blocks are empty, and a `run` that loads each block for one call alone.

    They give the tokens of `load_networks`, and hold one block's weights at a time.
    """
    networks = empty_networks(checkpoint, architecture)
    weights, outside_blocks = _by_block(networks, checkpoint)
    _load(networks, outside_blocks, dtype, device)

    def load_and_run(empty: Block, *args: Any) -> Tensor:
        block = copy.deepcopy(empty)
        _load(block, weights[empty], dtype, device)
        return run(block, *args)

    return networks, load_and_run


def _by_block(networks: Networks, checkpoint: Checkpoint) -> tuple[dict[Block, Weights], Weights]:
    """The weights of each block, the encoder's first; and the weights outside any block."""
    outside_blocks = dict(checkpoint.tensors)
    weights = {
        block: {name: outside_blocks.pop(f"{prefix}.{name}") for name in block.state_dict()}
        for prefix, block in networks.named_modules()
        if isinstance(block, Block)
    }
    return weights, outside_blocks


def _load(module: nn.Module, tensors: Weights, dtype: torch.dtype, device: torch.device) -> None:
    """Fill in some of an empty module's parameters, with q and k in `Rotation`'s channel order."""
    for name, tensor in tensors.items():
        owner_name, _, attribute = name.rpartition(".")
        owner = module.get_submodule(owner_name)
        multiplies = isinstance(owner, nn.Linear | nn.Conv3d)
        loaded = tensor.detach().to(device, dtype if multiplies else torch.float32, copy=True)
        if owner_name.endswith("attn.qkv"):
            attention = cast(Attention, module.get_submodule(owner_name.removesuffix(".qkv")))
            q_and_k = loaded.unflatten(0, (3, attention.heads, -1))[:2]
            q_and_k.copy_(q_and_k[:, :, _paired_halves(q_and_k.shape[2])])
        owner.register_parameter(attribute, nn.Parameter(loaded, requires_grad=False))
