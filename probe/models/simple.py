"""The simple probe: whitened tokens, attention pooling and a linear layer."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from tapjepa.core.recipe import ProbeSettings
from tapjepa.core.system.files import checksum
from tapjepa.probe.models.shape import probe_width

QUERY_DEVIATION = 0.25
USUAL_FEATURES = 2048
"""The classifiers' inputs are scaled as if there were this many, so one rate suits any width."""
SMALLEST_VARIANCE = 0.01
"""A component counts as having at least this fraction of the mean variance."""


class Whitening(nn.Module):
    """Standardises tokens, projects them on principal components, and half whitens the result.

    It is fitted without labels, and is not trained.
    """

    mean: Tensor
    matrix: Tensor

    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(token_width))
        self.register_buffer("matrix", torch.eye(token_width, width))

    def fit(self, tokens: Tensor) -> None:
        """Fit the mean and the projection on a sample of tokens [N, D]."""
        mean = tokens.mean(0)
        centred = tokens - mean
        covariance = (centred.T @ centred).cpu().double() / len(tokens)
        deviation = covariance.diagonal().clamp(min=0).sqrt()
        deviation = deviation.clamp(min=max(1e-3, 0.01 * float(deviation.mean())))
        variances, axes = torch.linalg.eigh(covariance / deviation.outer(deviation))
        width = self.matrix.shape[1]
        variances, axes = variances[-width:], axes[:, -width:]
        spreads = variances.clamp(min=max(1e-6, SMALLEST_VARIANCE * float(variances.mean()))).sqrt()
        # The components' mean variance is then 1.
        gains = (spreads * spreads.mean()).rsqrt()
        # Probes are saved in fp16, and must find the very components that they were trained on.
        self.mean.copy_(mean.half())
        self.matrix.copy_((axes * gains / deviation[:, None]).half())

    @cached_property
    def identity(self) -> int:
        """A checksum that equal whitenings share. It is cached, so ask only after fitting."""
        return checksum(torch.vstack([self.mean, self.matrix.T]).cpu().numpy().tobytes())

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens [..., D] give [..., width]."""
        return (tokens - self.mean) @ self.matrix


class SimpleProbe(nn.Module):
    """Each field has its own queries, whose weighted means of the tokens feed its classifier."""

    def __init__(self, settings: ProbeSettings, token_width: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes, self.dropout = list(sizes), settings.dropout
        width = probe_width(settings, token_width)
        self.whitening = Whitening(token_width, width)
        self.queries = nn.Parameter(torch.zeros(len(sizes) * settings.heads, width))
        self.classifiers = nn.ModuleList(nn.Linear(settings.heads * width, size) for size in sizes)

    def folded_queries(self) -> Tensor:
        """The queries [fields x heads, width], to be multiplied with normalised tokens."""
        scaled: Tensor = self.queries * self.queries.shape[1] ** -0.25
        return scaled

    def from_means(self, means: Tensor) -> Tensor:
        """Each query's mean of the tokens [B, fields x heads, width] gives fp32 logits."""
        features = means.reshape(len(means), len(self.sizes), -1)
        features = features * (USUAL_FEATURES / features.shape[-1]) ** 0.5
        if self.training and self.dropout:
            # On a CPU this is several times as fast as torch's own dropout.
            is_kept = torch.rand(features.shape, device=features.device) >= self.dropout
            features = features * is_kept / (1 - self.dropout)
        fields = zip(self.classifiers, features.unbind(1), strict=True)
        return torch.cat([layer(own) for layer, own in fields], dim=1).float()

    @torch.no_grad()
    def initialise(self, generator: torch.Generator, first_bias: Tensor) -> None:
        """Draw the queries, and start the classifiers at zero weights and `first_bias` [class]."""
        self.whitening = Whitening(*self.whitening.matrix.shape)
        self.queries.normal_(0, QUERY_DEVIATION, generator=generator)
        for classifier, bias in zip(self.classifiers, first_bias.split(self.sizes), strict=True):
            classifier.get_parameter("weight").zero_()
            classifier.get_parameter("bias").copy_(bias)
