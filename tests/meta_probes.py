"""Probes in Meta's file format, and their maths written out with no shortcut."""

import csv

import numpy as np
import torch
import torch.nn.functional as F

ABSENT_NOUNS = (205, 240, 270, 275, 286, 288, 289, 290, 294, 295, 296)
SIZES = {"verb": 97, "noun": 289, "action": 3568}


def make_probe(width):
    """Random weights under Meta's names, large enough for attention to be far from uniform."""
    generator = torch.Generator().manual_seed(0)
    norms_and_mlp = {"norm1": (1,), "norm2": (1,), "mlp.fc1": (4, 1), "mlp.fc2": (1, 4)}
    blocks = {f"blocks.{n}": {"attn.qkv": (3, 1), "attn.proj": (1, 1)} for n in range(3)}
    blocks["cross_attention_block"] = {"xattn.q": (1, 1), "xattn.kv": (2, 1)}
    shapes = {
        f"pooler.{block}.{layer}": [width * n for n in sizes]
        for block, layers in blocks.items()
        for layer, sizes in (layers | norms_and_mlp).items()
    }
    shapes |= {f"{field}_classifier": [size, width] for field, size in SIZES.items()}
    weights = {"pooler.query_tokens": torch.randn(1, 3, width, generator=generator)}
    for name, shape in shapes.items():
        weight = torch.randn(shape, generator=generator)
        weights[f"{name}.weight"] = weight / shape[1] ** 0.5 if shape[1:] else 1 + weight / 10
        weights[f"{name}.bias"] = torch.randn(shape[0], generator=generator) / 10
    for field in SIZES:
        weights[f"{field}_classifier.weight"] /= 4
        weights[f"{field}_classifier.bias"] -= 2
    return weights


def save_probe(weights, path):
    """With a second probe and optimiser state beside it, as Meta's training leaves them."""
    first = {f"module.{name}": tensor for name, tensor in weights.items()}
    second = {"module.pooler.query_tokens": torch.zeros(1)}
    optimiser = {"state": {0: {"step": torch.tensor(5.0)}}, "param_groups": [{"lr": 1e-3}]}
    torch.save({"classifiers": [first, second], "opt": [optimiser], "epoch": 20}, path)
    return path


def column_ids(annotations):
    """The id of each of Meta's columns, by field."""
    with (annotations / "EPIC_100_train.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["narration_id"])
    pairs = list({(int(row["verb_class"]), int(row["noun_class"])) for row in rows})
    assert pairs[:4] == [(26, 21), (12, 123), (13, 88), (18, 17)]
    return {
        "verb": [str(verb) for verb in range(97)],
        "noun": [str(noun) for noun in range(300) if noun not in ABSENT_NOUNS],
        "action": [f"{verb},{noun}" for verb, noun in pairs],
    }


def probabilities(weights, tokens, heads=16):
    """One clip's tokens [N, D] give the probability of each of Meta's columns, by field."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        return F.layer_norm(
            x, x.shape[1:], weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-5
        )

    def attention(*parts):
        each_head = zip(*(part.chunk(heads, dim=1) for part in parts), strict=True)
        mixed = [(q @ k.T / q.shape[1] ** 0.5).softmax(1) @ v for q, k, v in each_head]
        return torch.cat(mixed, dim=1)

    def with_mlp(block, x):
        hidden = F.gelu(linear(f"{block}.mlp.fc1", norm(f"{block}.norm2", x)))
        return x + linear(f"{block}.mlp.fc2", hidden)

    for block in (f"pooler.blocks.{n}" for n in range(3)):
        qkv = linear(f"{block}.attn.qkv", norm(f"{block}.norm1", tokens)).chunk(3, dim=1)
        tokens = with_mlp(block, tokens + linear(f"{block}.attn.proj", attention(*qkv)))
    block, queries = "pooler.cross_attention_block", weights["pooler.query_tokens"][0]
    kv = linear(f"{block}.xattn.kv", norm(f"{block}.norm1", tokens)).chunk(2, dim=1)
    queries = with_mlp(block, queries + attention(linear(f"{block}.xattn.q", queries), *kv))

    found = {}
    for field, query in zip(SIZES, queries, strict=True):
        p = linear(f"{field}_classifier", query).double().sigmoid().numpy()
        m = 0.25 * (1 - p) ** 2 * (1 / p - 2 * np.log(p) / (1 - p))
        n = 0.75 * p**2 * (1 / (1 - p) - 2 * np.log(1 - p) / p)
        found[field] = n / (m + n) / (n / (m + n)).sum()
    return found
