"""The forms that a checkpoint may take, and the reasons for which one is refused."""

import errno
import json
import mmap
import os
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tapjepa import TapJepaError
from tapjepa.extract.backbone import hub
from tapjepa.extract.backbone.checkpoints import open_checkpoint
from tests.hub_folders import hub_tensors, write_hub_folder
from tests.test_backbone import FRAMES, load

HUGE_BYTES = max(40 * 10**9, 2 * psutil.virtual_memory().total)


def assert_same_backbone(path, plain):
    ours, theirs = load(path), load(plain)
    assert ours.checkpoint.digest() == theirs.checkpoint.digest()
    assert all(map(torch.equal, ours(FRAMES, [1, 0.3]), theirs(FRAMES, [1, 0.3]), strict=True))


def resave(checkpoint, path, rename=str, **beside):
    content = torch.load(checkpoint)
    parts = {key: {rename(name): t for name, t in part.items()} for key, part in content.items()}
    torch.save(beside | parts, path)
    return path


def mapping_modes(path):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[1] for line in lines if line.endswith(str(path))}


def test_a_checkpoint_larger_than_memory_opens_read_only(checkpoint, tmp_path):
    content, path = torch.load(checkpoint), tmp_path / "huge.pt"
    with torch._subclasses.FakeTensorMode():
        state = [torch.empty(HUGE_BYTES // 8, dtype=torch.uint8) for _ in range(8)]
    # Every tensor is left as a hole, and then the weights, which lie past 40 GB, are filled in.
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save({"opt": state} | content, path)
    weights = [tensor for part in content.values() for tensor in part.values()]
    reader = torch.PyTorchFileReader(str(path))
    with path.open("r+b") as file:
        for key, tensor in enumerate(weights, start=len(state)):
            file.seek(reader.get_record_offset(f"data/{key}"))
            file.write(tensor.numpy().tobytes())
    path.chmod(0o444)
    assert path.stat().st_size > HUGE_BYTES
    opened = open_checkpoint(str(path))
    assert mapping_modes(opened.path) == {"r--s"}
    assert_same_backbone(path, checkpoint)
    path.unlink()


def test_safetensors_larger_than_memory_open_read_only(checkpoint, tmp_path):
    path = write_hub_folder(checkpoint, tmp_path / "huge") / "model.safetensors"
    content = path.read_bytes()
    start = 8 + struct.unpack("<Q", content[:8])[0]
    header, data = json.loads(content[8:start]), content[start:]
    header["classifier.weight"] = {
        "dtype": "F16",
        "shape": [HUGE_BYTES // 2],
        "data_offsets": [len(data), len(data) + HUGE_BYTES],
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    os.truncate(path, path.stat().st_size + HUGE_BYTES)
    opened = open_checkpoint(str(path.parent))
    assert mapping_modes(opened.path / path.name) == {"r--s"}
    assert_same_backbone(path.parent, checkpoint)
    path.unlink()


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.backbone.{}".format,
        "_orig_mod.module.backbone.{}".format,
        lambda name: name.replace("blocks.0.", "blocks.0._orig_mod."),
    ],
)
def test_the_prefixes_of_wrappers_change_nothing(checkpoint, tmp_path, rename):
    assert_same_backbone(resave(checkpoint, tmp_path / "wrapped.pt", rename), checkpoint)


def rewrite(path, change=lambda data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith("data.pkl") else data)
    return path


def test_numpy_values_beside_the_weights_change_nothing(checkpoint, tmp_path):
    values = {"loss": np.float64(0.5), "epoch": np.int32(3), "rng": np.random.get_state()}
    path = resave(checkpoint, tmp_path / "numpy.pt", **values)
    assert_same_backbone(path, checkpoint)
    as_numpy_1_wrote_it = rewrite(path, lambda pkl: pkl.replace(b"numpy._core", b"numpy.core"))
    assert_same_backbone(as_numpy_1_wrote_it, checkpoint)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_was_packed_again_changes_nothing(checkpoint, tmp_path, compression):
    path = shutil.copy(checkpoint, tmp_path / "packed.pt")
    assert_same_backbone(rewrite(path, compression=compression), checkpoint)


def test_weights_that_are_views_of_one_buffer_change_nothing(checkpoint, tmp_path):
    content = torch.load(checkpoint)
    weights = content["predictor"]
    parts = torch.cat([t.flatten() for t in weights.values()]).split(
        [t.numel() for t in weights.values()]
    )
    for (name, tensor), part in zip(weights.items(), parts, strict=True):
        weights[name] = torch.nn.Parameter(part.view_as(tensor))
    weights["predictor_proj.weight"] = weights["predictor_proj.weight"].data.T.contiguous().T
    torch.save(content, tmp_path / "views.pt")
    assert_same_backbone(tmp_path / "views.pt", checkpoint)


@pytest.mark.parametrize(
    ("prefix", "shards"), [("", 1), ("", 3), ("vjepa2.", 1), ("_orig_mod.vjepa2.", 2)]
)
def test_hugging_face_folders_give_the_plain_saves_tokens(checkpoint, tmp_path, prefix, shards):
    assert_same_backbone(write_hub_folder(checkpoint, tmp_path, prefix, shards), checkpoint)


@pytest.mark.slow
def test_the_folders_that_transformers_writes_agree(checkpoint, tmp_path):
    from transformers import VJEPA2Config, VJEPA2ForVideoClassification

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 2}
    sizes |= {"pred_hidden_size": 24, "pred_num_hidden_layers": 3, "pred_num_attention_heads": 2}
    config = VJEPA2Config(**sizes, pred_mlp_ratio=2, pred_num_mask_tokens=3)
    classifier = VJEPA2ForVideoClassification(config)
    classifier.vjepa2.load_state_dict(hub_tensors(checkpoint))
    classifier.vjepa2.save_pretrained(tmp_path / "plain")
    classifier.save_pretrained(tmp_path / "classifier")
    classifier.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    for name in ("plain", "classifier", "shards"):
        assert_same_backbone(tmp_path / name, checkpoint)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("wrap", [lambda code: code, lambda code: np.array([code], object)])
def test_pickled_code_never_runs(checkpoint, tmp_path, wrap):
    path = resave(checkpoint, tmp_path / "code.pt", args=wrap(MakesAFolder(tmp_path / "ran")))
    with pytest.raises(TapJepaError, match=r"pickled code \(posix\.mkdir\)"):
        open_checkpoint(str(path))
    assert not (tmp_path / "ran").exists()


def refusal(path):
    with pytest.raises(TapJepaError) as caught:
        open_checkpoint(str(path))
    return str(caught.value)


def test_only_a_file_that_is_cut_short_should_be_fetched_again(checkpoint, tmp_path):
    folder = write_hub_folder(checkpoint, tmp_path / "folder")
    os.truncate(folder / "model.safetensors", 9000)
    (tmp_path / "empty.pt").touch()
    assert "Fetch it again" in refusal(folder)
    assert "Fetch it again" in refusal(tmp_path / "empty.pt")

    (tmp_path / "notes.pt").write_text("Not weights at all.")
    with zipfile.ZipFile(tmp_path / "photos.pt", "w") as archive:
        archive.writestr("photo.jpg", "")
    torch.save({"model": {}}, tmp_path / "other.pt")
    torch.save({"ema_encoder": {"norm.bias": np.zeros(3)}}, tmp_path / "array.pt")
    (write_hub_folder(checkpoint, tmp_path / "lacking", shards=2) / "part1.safetensors").unlink()
    escaping = write_hub_folder(checkpoint, tmp_path / "escaping", shards=2)
    (escaping / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    quantised = write_hub_folder(checkpoint, tmp_path / "quantised") / "model.safetensors"
    save_file({name: t.char() for name, t in load_file(quantised).items()}, quantised)
    causes = {
        "notes.pt": "not a checkpoint as torch.save writes them",
        "photos.pt": "torch cannot read",
        "other.pt": "needs `predictor`",
        "array.pt": "encoder.norm.bias, which is not a tensor",
        "lacking": "lacks part1.safetensors",
        "escaping": "files beside it",
        "quantised": "as I8",
    }
    for name, cause in causes.items():
        assert cause in (message := refusal(tmp_path / name))
        assert "again" not in message.replace(str(tmp_path), "")


def test_a_limit_on_address_space_is_named(checkpoint, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    monkeypatch.setattr(mmap, "mmap", refuse)
    assert refusal(checkpoint).endswith("Raise the limit on address space, `ulimit -v`.")


def test_another_kind_of_model_is_told_that_only_vjepa_is_supported(tmp_path):
    tensors = {"embeddings.cls_token": torch.ones(1), "encoder.layer.0.norm1.bias": torch.ones(1)}
    save_file(tensors, tmp_path / "model.safetensors")
    torch.save(tensors, tmp_path / "dino.pt")
    for path, config, cause in (
        (tmp_path, {"model_type": "dinov2"}, "is a dinov2 model"),
        (tmp_path, {}, "no predictor"),
        (tmp_path / "dino.pt", {}, "needs `predictor`"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(TapJepaError, match=f"{cause}.*Only V-JEPA"):
            load(path)


def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    (config := tmp_path / "config.json").write_text('{"model_type": "dinov2"}')
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_: str(config))
    monkeypatch.setattr(hub, "get_hf_file_metadata", None)
    with pytest.raises(TapJepaError, match="someone/dino is a dinov2 model"):
        open_checkpoint("someone/dino")
