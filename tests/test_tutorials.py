"""The tutorials' commands, as they are written, on a toy JIGSAWS and on the demo's data."""

import re
import shlex
import shutil
from pathlib import Path
from string import Template

import pytest

from tapjepa.demo.dataset import PLAIN_VIDEOS, render_dataset
from tests import colours
from tests.toys import printed, sets

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ("tutorial-dataset.md", "tutorial-ablation.md")
RUNS = "default plain augmented encoder predictor cross-entropy focal history"


def commands(pages):
    text = "".join((DOCS / name).read_text() for name in pages).replace("\\\n", "")
    return "".join(re.findall("```sh\n(.*?)```", text, re.DOTALL)).splitlines()


def follow(lines, checkpoint, names):
    """What each command prints, with a tiny backbone in the place of ViT-L."""
    tiny = sets(
        f"backbone.checkpoint={checkpoint}", "backbone.heads=2", "backbone.predictor_heads=2"
    )
    tiny += sets("clip.frames=4", "clip.resolution=32", "probe.replicas=1", "train.epochs=4")
    outputs = {}
    for line in lines:
        program, *arguments = shlex.split(Template(line).substitute(names))
        assert program == "tapjepa"
        outputs[line] = printed(*arguments, *(tiny if "--recipe" in arguments else []))
    return outputs


def first_cells(table):
    return [row.split()[0] for row in table.split("\n\n")[1].splitlines()[2:]]


def test_both_tutorials_run(tmp_path, checkpoint, monkeypatch, no_workers):
    monkeypatch.chdir(tmp_path)
    (transcriptions := tmp_path / "Suturing/transcriptions").mkdir(parents=True)
    for number, surgeon in enumerate("BCDEFGHI"):
        labels = [(number + scene + number // 4 * (scene // 4)) % 4 for scene in range(8)]
        colours.write_scenes(Path(f"Suturing/video/Suturing_{surgeon}001_capture1.mp4"), labels)
        lines = [
            f"{30 * scene + 56} {30 * scene + 85} G{label} " for scene, label in enumerate(labels)
        ]
        (transcriptions / f"Suturing_{surgeon}001.txt").write_text("\n".join(lines))

    names = {"VIDEOS": "Suturing/video", "CLIP": "Suturing/video/Suturing_C001_capture1.mp4"}
    outputs = follow(commands(PAGES), checkpoint, names)

    assert "on 64 held-out actions of 8 videos" in outputs["tapjepa compare folds --baseline"]
    surgeons = re.findall(r"^folds +(\w) ", outputs["tapjepa compare folds --by participant"], re.M)
    assert surgeons == list("BCDEFGHI")
    table = outputs[f"tapjepa compare {RUNS} --baseline"]
    assert "on 16 held-out actions of 2 videos" in table
    assert first_cells(table) == [*RUNS.split(), "frequency"]
    assert re.findall(
        r"^default +([\d.]+)", outputs["tapjepa compare default --by gap"], re.MULTILINE
    )[:3] == ["1.0", "0.5", "2.0"]
    assert Path("timeline.png").exists()


@pytest.mark.slow
def test_both_tutorials_run_on_the_demos_data(tmp_path, checkpoint, monkeypatch, no_workers):
    monkeypatch.chdir(tmp_path)
    render_dataset(Path("demo/data"), PLAIN_VIDEOS)
    shutil.copytree("demo/data/plain", "annotations")
    names = {"VIDEOS": "demo/data", "CLIP": "demo/data/P01/videos/P01_101.MP4"}
    _, *after_step_1 = commands(PAGES)
    outputs = follow(after_step_1, checkpoint, names)

    assert "on 160 held-out actions of 8 videos" in outputs["tapjepa compare folds --baseline"]
    table = outputs["tapjepa compare folds --by participant"]
    videos = sorted(path.stem for path in Path("demo/data").rglob("*.MP4"))
    assert re.findall(r"^folds +(P\S+) ", table, re.MULTILINE)[:8] == videos
    assert first_cells(outputs[f"tapjepa compare {RUNS} --baseline"]) == [
        *RUNS.split(),
        "frequency",
    ]
