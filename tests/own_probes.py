"""Probes such as a user would write."""

from torch import nn


class MeanProbe(nn.Module):
    def __init__(self, token_width, sizes):
        super().__init__()
        self.sizes = sizes
        self.norm = nn.BatchNorm1d(token_width)
        self.layers = nn.Sequential(
            nn.Linear(token_width, 64), nn.GELU(), nn.Dropout(0.2), nn.Linear(64, sum(sizes))
        )
        self.frozen = nn.Parameter(nn.init.ones_(self.norm.weight.detach().clone()), False)
        self.alias = self.layers[0]

    def forward(self, tokens):
        tokens *= self.frozen
        return self.layers(self.norm(tokens.mean(dim=1)))


class WrongShape(MeanProbe):
    def forward(self, tokens):
        return super().forward(tokens)[:, 1:]


def not_a_module(token_width, sizes):
    raise AssertionError("It was called.")
