"""The toy checkpoint as a Hugging Face folder, written without importing transformers."""

import json

import torch
from safetensors.torch import save_file

NAMES = {
    "encoder.patch_embed": "encoder.embeddings.patch_embeddings",
    "encoder.blocks": "encoder.layer",
    "encoder.norm": "encoder.layernorm",
    "predictor.predictor_embed": "predictor.embeddings.predictor_embeddings",
    "predictor.predictor_blocks": "predictor.layer",
    "predictor.predictor_norm": "predictor.layernorm",
    "predictor.predictor_proj": "predictor.proj",
}


def hub_tensors(checkpoint):
    """The state of a `VJEPA2Model` with the weights of a checkpoint in Meta's format."""
    content = torch.load(checkpoint)
    predictor = content["predictor"]
    masks = [predictor.pop(name) for name in list(predictor) if name.startswith("mask_tokens")]
    tensors = {"predictor.embeddings.mask_tokens": torch.stack(masks)}
    for network, weights in (("encoder", content["target_encoder"]), ("predictor", predictor)):
        for key, tensor in weights.items():
            part, rest = key.split(".", 1)
            name = f"{NAMES[f'{network}.{part}']}.{rest}".replace("attn", "attention")
            if "qkv" not in name:
                tensors[name] = tensor
                continue
            for role, third in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                tensors[name.replace("qkv", role)] = third.clone()
    return tensors


def write_hub_folder(checkpoint, folder, prefix="", shards=1):
    """With a `prefix`, it is a classifier's folder. Shards split q, k and v between them."""
    folder.mkdir(exist_ok=True)
    tensors = {prefix + name: tensor for name, tensor in hub_tensors(checkpoint).items()}
    if prefix:
        outer = prefix.removesuffix("vjepa2.")
        tensors |= {
            outer + name: torch.ones(2) for name in ("pooler.query_tokens", "classifier.bias")
        }
    config = {"num_attention_heads": 2, "pred_num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    files = (
        ["model.safetensors"] if shards == 1 else [f"part{i}.safetensors" for i in range(shards)]
    )
    places = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        save_file({name: t for name, t in tensors.items() if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
