"""The tutorials' commands, as they are written, on a toy in the layout of JIGSAWS."""

import re
import shlex
from pathlib import Path
from string import Template

from tests import colours
from tests.toys import printed, sets

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ("tutorial-dataset.md", "tutorial-ablation.md")


def blocks(language):
    pages = ((DOCS / name).read_text() for name in PAGES)
    return [
        block for page in pages for block in re.findall(f"```{language}\n(.*?)```", page, re.DOTALL)
    ]


def test_both_tutorials_run(tmp_path, checkpoint, monkeypatch, no_workers):
    monkeypatch.chdir(tmp_path)
    (transcriptions := tmp_path / "Suturing/transcriptions").mkdir(parents=True)
    for number, surgeon in enumerate("BDCF"):
        labels = [(number + scene) % 4 for scene in range(8)]
        colours.write_scenes(Path(f"Suturing/video/Suturing_{surgeon}001_capture1.mp4"), labels)
        lines = [
            f"{30 * scene + 56} {30 * scene + 85} G{label} " for scene, label in enumerate(labels)
        ]
        (transcriptions / f"Suturing_{surgeon}001.txt").write_text("\n".join(lines))
    (script,) = blocks("python")
    exec(script, {})

    tiny = sets(
        f"backbone.checkpoint={checkpoint}", "backbone.heads=2", "backbone.predictor_heads=2"
    )
    tiny += sets(
        "clip.frames=4", "clip.resolution=32", "probe.replicas=1", "probe.width=0", "train.epochs=4"
    )
    names = {"VIDEOS": "Suturing/video", "CLIP": "Suturing/video/Suturing_C001_capture1.mp4"}
    outputs = {}
    for line in "".join(blocks("sh")).splitlines():
        program, *arguments = shlex.split(Template(line).substitute(names))
        assert program == "tapjepa"
        outputs[line] = printed(*arguments, *(tiny if "--recipe" in arguments else []))

    table = outputs["tapjepa compare --baseline"]
    assert "on 16 held-out actions of 2 videos" in table
    rows = [
        "default",
        "augmented",
        "balanced-softmax",
        "cross-entropy",
        "encoder",
        "history",
        "plain",
        "predictor",
        "frequency",
    ]
    assert [row.split()[0] for row in table.split("\n\n")[1].splitlines()[2:]] == rows
    assert re.findall(
        r"^default +([\d.]+)", outputs["tapjepa compare default --by gap"], re.MULTILINE
    )[:3] == ["1.0", "0.5", "2.0"]
    assert Path("timeline.png").exists()
