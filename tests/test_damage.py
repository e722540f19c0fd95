"""Damage is named, mended where it can be, and never changes a result in silence."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tapjepa
from tapjepa import TapJepaError
from tests.test_processes import stop_in_the_second_epoch
from tests.test_training import assert_same_up_to_rounding
from tests.toys import cli, flip_a_bit, sets

DOCUMENTS = [
    "work.json",
    "annotations.json",
    "tokens.zarr/zarr.json",
    "runs/default/run.json",
    "runs/default/replica1/files.json",
    "runs/default/replica1/outcome.json",
]


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_flipped_bit_in_a_document_is_named_and_verify_restores_it(learner, name):
    path, rng = learner.work / name, random.Random(name)
    whole = path.read_bytes()
    # The last bytes of zarr.json are Zarr's own, and we do not read them.
    for _ in range(12):
        flip_a_bit(path, rng.uniform(0.01, 0.97), rng.randrange(8))
        with pytest.raises(
            TapJepaError, match=f"{path.name} is damaged.*`tapjepa verify` restores"
        ):
            learner.submit()
        path.write_bytes(whole)
    for spoil in (flip_a_bit, lambda path: path.unlink(), lambda path: path.write_text("[]")):
        spoil(path)
        learner.verify()
        assert path.read_bytes() == whole


def test_a_wrong_width_blames_the_metadata_and_costs_no_chunk(learnt, learner, capsys):
    header = learner.work / "tokens.zarr/zarr.json"
    header.write_text(header.read_text().replace('"width": 32', '"width": 33'))
    spare = (learner.work / ".tokens.zarr.spare").rename(learner.data / "spare")
    with pytest.raises(TapJepaError, match=r"zarr\.json is damaged"):
        learner.verify()
    spare.rename(learner.work / ".tokens.zarr.spare")
    learner.verify()
    assert "metadata" in capsys.readouterr().err
    assert learner.chunks() == learnt.chunks()


def test_whole_chunks_that_were_set_aside_come_back(learnt, learner):
    for path in list(learner.work.glob("tokens.zarr/train/*/c.*")):
        path.rename(f"{path}.damaged")
    learner.verify()
    assert learner.chunks() == learnt.chunks()


@pytest.mark.parametrize("place", [0.001, 0.02, 0.5, 0.999])
def test_damaged_scores_are_named_and_scored_again(learner, place):
    flip_a_bit(learner.work / "runs/default/replica1/epoch5.test.npy", place, bit=0)
    for command in (learner.submit, learner.verify):
        with pytest.raises(TapJepaError, match=r"epoch5\.test\.npy.*damaged.*train-probes"):
            command()
    cli(*learner.train())
    learner.verify()
    assert learner.top1("--split=test") == [100]


def test_damaged_scores_of_an_epoch_with_no_probe_are_only_refused(learner):
    flip_a_bit(learner.work / "runs/default/replica0/epoch1.holdout.npy")
    learner.submit()
    with pytest.raises(TapJepaError, match="probe was not kept"):
        learner.submit(*sets("fusion.first_epoch=1"))
    learner.verify()
    with pytest.raises(TapJepaError, match="probe was not kept"):
        learner.submit(*sets("fusion.first_epoch=1"))


def test_verify_writes_zarrs_own_descriptions_anew(learnt, learner):
    names = ["tokens.zarr/validation/zarr.json", "tokens.zarr/validation/evaluation/zarr.json"]
    for name in names:
        flip_a_bit(learner.work / name)
    learner.verify()
    for name in names:
        assert (learner.work / name).read_bytes() == (learnt.work / name).read_bytes()


def test_a_damaged_state_is_never_resumed(trained, toy):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        stop_in_the_second_epoch(patch.setattr)
        cli(*toy.train())
    flip_a_bit(state := toy.work / "runs/default/replica1/state.pt", 0.4)
    for line in (toy.train(), ["verify", "--work", toy.work]):
        with pytest.raises(TapJepaError, match=r"state\.pt is damaged"):
            cli(*line)
    state.unlink()
    cli(*toy.train())
    assert toy.scores() == trained.scores()


def test_a_nan_in_a_probe_is_named_and_the_advice_mends_it(learnt, learner, tmp_path):
    cli("export", "--work", learner.work, "--out", model := tmp_path / "model")
    for folder, origin in (
        (learner.work / "runs/default", {"work": learner.work}),
        (model, {"model": model}),
    ):
        weights = load_file(path := folder / "replica1/epoch6.safetensors")
        weights["classifiers.0.bias"][0] = torch.nan
        save_file(weights, path)
        with pytest.raises(TapJepaError, match=r"epoch6\.safetensors is missing or damaged"):
            tapjepa.predict(learner.video("test0"), 2, device="cpu", **origin)
    with pytest.raises(TapJepaError, match="Delete that replica's folder"):
        learner.verify()
    cli("export", "--work", learnt.work, "--out", again := tmp_path / "again")
    (again / "replica1/epoch6.safetensors").unlink()
    cli("export", "--work", learnt.work, "--out", again)
    assert tapjepa.predict(learner.video("test0"), 2, model=again, device="cpu")
    shutil.rmtree(learner.work / "runs/default/replica1")
    cli(*learner.train())
    shutil.rmtree(model)
    cli("export", "--work", learner.work, "--out", model)
    assert tapjepa.predict(learner.video("test0"), 2, model=model, device="cpu")
    assert_same_up_to_rounding(learner.work / "runs/default", learnt.work / "runs/default")


def test_a_damaged_log_is_named(learner):
    (learner.work / "runs/default/replica0/epochs.jsonl").write_text('{"epoch": "x"}')
    for line in ("report", "verify"):
        with pytest.raises(TapJepaError, match=r"epochs\.jsonl is damaged"):
            cli(line, "--work", learner.work)


def test_a_newer_format_asks_for_an_upgrade_and_is_left_alone(learner, monkeypatch):
    from tapjepa.core.store import documents
    from tapjepa.core.store.work import WorkDocument

    path = learner.work / "work.json"
    stored = WorkDocument.read(path)
    with monkeypatch.context() as patch:
        patch.setattr(documents, "FORMAT", 4)
        path.write_bytes(newer := stored.to_bytes())
    with pytest.raises(TapJepaError, match=r"has format 4.*Upgrade"):
        learner.verify()
    assert path.read_bytes() == newer
