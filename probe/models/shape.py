"""What a probe costs in parameters and arithmetic, worked out without torch."""

from dataclasses import dataclass, replace
from functools import cached_property

from tapjepa.core.data.labels import Classes
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import ProbeSettings, Recipe
from tapjepa.core.scoring.outputs import Outputs
from tapjepa.core.store.layout import Layout

MLP_RATIO = 4


def probe_width(settings: ProbeSettings, token_width: int) -> int:
    """The width at which a probe works. `sized` replaces `auto` before any probe is built."""
    width = token_width if settings.width == "auto" else settings.width or token_width
    if settings.kind == "simple":
        return min(width, token_width)
    if width % settings.heads:
        raise TapJepaError(f"probe.heads is {settings.heads}; it must divide the width, {width}.")
    return width


@dataclass(frozen=True)
class ProbeShape:
    """What goes into a run's probes, and what comes out."""

    recipe: Recipe
    stored: Layout
    classes: Classes

    @cached_property
    def outputs(self) -> Outputs:
        """What the probes put out."""
        return Outputs(self.recipe, self.classes)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of columns of each output."""
        return tuple(self.outputs.sizes.values())

    @cached_property
    def pooled(self) -> Layout:
        """The layout of the tokens after any pooling that is done while reading."""
        settings = self.recipe.probe
        if not 0 < settings.max_tokens < self.stored.tokens:
            return self.stored
        if self.stored.pooled:
            raise TapJepaError(
                "probe.max_tokens needs a store with every token; this one is pooled."
            )
        return replace(self.stored, max_tokens=settings.max_tokens, pooling=settings.pooling)

    @cached_property
    def seen(self) -> range:
        """Which of the pooled tokens the probe sees."""
        first_predicted, count = self.pooled.encoder_tokens, self.pooled.tokens
        choices = {
            "both": range(count),
            "encoder": range(first_predicted),
            "predictor": range(first_predicted, count),
        }
        return choices[self.recipe.probe.tokens]

    @property
    def kept_tokens(self) -> int:
        """How many of the seen tokens a training clip keeps, under token dropout."""
        return max(1, round(len(self.seen) * (1 - self.recipe.train.token_dropout)))

    @property
    def width(self) -> int:
        """The width of the probe. For a user's own probe, this is the width of the tokens."""
        if self.recipe.probe.module:
            return self.stored.width
        return probe_width(self.recipe.probe, self.stored.width)

    @property
    def is_simple(self) -> bool:
        """Whether the probes are of the simple kind."""
        return self.recipe.probe.kind == "simple" and not self.recipe.probe.module

    @property
    def shares_attention(self) -> bool:
        """Whether replicas can attend to the tokens in one product: nothing trained comes first."""
        settings = self.recipe.probe
        if self.is_simple:
            return True
        return not settings.module and settings.blocks == 1 and self.width == self.stored.width

    @property
    def parameters(self) -> int:
        """The number of one probe's parameters."""
        width, token_width = self.width, self.stored.width
        if self.is_simple:
            features = self.recipe.probe.heads * width
            return len(self.sizes) * features + (features + 1) * sum(self.sizes)
        narrowing = (token_width + 1) * width if width != token_width else 0
        mlp_and_norms = 2 * MLP_RATIO * width**2 + (MLP_RATIO + 1) * width + 4 * width
        block = 4 * (width + 1) * width + mlp_and_norms
        query_block = (3 * (width + 1) + len(self.sizes)) * width + mlp_and_norms
        classifiers = (width + 1) * sum(self.sizes)
        return narrowing + (self.recipe.probe.blocks - 1) * block + query_block + classifiers

    @property
    def training_flops(self) -> float:
        """The FLOPs to train one probe on one clip: three times those of a forward pass.

        The backward pass takes two products for each forward product. The first layer needs only
        one, because the tokens need no gradient.
        """
        tokens, token_width, settings = self.kept_tokens, self.stored.width, self.recipe.probe
        spared = 0
        if self.is_simple:
            spared = 4 * tokens * self.width * settings.heads * len(self.sizes)
        elif self.width != token_width:
            spared = 2 * tokens * token_width * self.width
        elif settings.blocks == 1:
            spared = 4 * tokens * token_width * settings.heads * len(self.sizes)
        return 3 * self.forward_flops(tokens) - spared

    def shared_flops(self, tokens: int) -> float:
        """The FLOPs of whitening one clip, which is done once for all the replicas."""
        return 2 * tokens * self.stored.width * self.width if self.is_simple else 0

    def forward_flops(self, tokens: int) -> float:
        """The FLOPs of one probe's forward pass on one clip of this many tokens."""
        width, token_width, settings = self.width, self.stored.width, self.recipe.probe
        if self.is_simple:
            return 2 * settings.heads * width * (2 * tokens * len(self.sizes) + sum(self.sizes))
        narrowing = 2 * tokens * token_width * width if width != token_width else 0
        block = tokens * width * ((8 + 4 * MLP_RATIO) * width + 4 * tokens)
        one_query = 4 * tokens * width * settings.heads + (2 + 4 * MLP_RATIO) * width**2
        queries = len(self.sizes) * one_query + 2 * width * sum(self.sizes)
        return narrowing + (settings.blocks - 1) * block + queries
