import re
import shutil

from playwright.sync_api import sync_playwright

from tapjepa.core.data.labels import LabelSpace
from tapjepa.extract import footage
from tapjepa.extract.video.workers import run_tasks
from tapjepa.report.page import write_results_report
from tests.conftest import skip_unless_ci
from tests.test_confusion import results_of
from tests.toys import cli

NAME = "<img src=x onerror=alert(1)>$\\oops$"


def test_the_page_loads_in_chromium_with_no_errors_and_no_requests(fresh, tmp_path, monkeypatch):
    monkeypatch.setattr(footage, "run_tasks", run_tasks)  # The stills come from real workers.
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        skip_unless_ci("chromium is not on PATH")
    names = "".join(f"{label},{NAME}{label}\n" for label in range(7))
    (fresh.annotations / "EPIC_100_verb_classes.csv").write_text(f"id,key\n{names}")
    cli(*fresh.extract())
    cli(*fresh.train("train.holdout=1"))
    cli("report", "--work", fresh.work, "--out", report := tmp_path / "report.html")
    cli(
        "predict",
        fresh.video("P04_101"),
        "--at",
        2,
        "--work",
        fresh.work,
        "--picture",
        tmp_path / "p.svg",
    )

    trouble = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happened: trouble.append(happened))
        page.on(
            "request", lambda r: r.url.startswith(("data:", report.as_uri())) or trouble.append(r)
        )
        page.goto(report.as_uri())
        text = page.inner_text("body")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator("figure.future").count() > 0
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert trouble == []
    assert NAME in text
    assert "never seen by the model" in text


def test_the_report_needs_no_video(trained, tmp_path):
    cli("report", "--work", trained.work, "--data", tmp_path, "--out", tmp_path / "report.html")
    assert "The video is not at hand" in (tmp_path / "report.html").read_text()


def words_of(path):
    return " ".join(re.sub("<[^>]*>", " ", path.read_text().partition("<body>")[2]).split())


def test_results_alone_make_a_page(tmp_path):
    true, space = [0, 0, 0, 1], LabelSpace({"action": [NAME, "b"]})
    results, baseline = results_of(true, [0, 0, 0, 1]), results_of(true, [0, 0, 0, 0])
    write_results_report(NAME, [], results, baseline, space, out := tmp_path / "folds.html")
    assert "<img" not in out.read_text()
    words = words_of(out)
    assert re.search(r"Frequency baseline 75.00 .* This model 100.00 .* Gain 25.00", words)
    assert "person0 2 100.0 person1 2 100.0" in words
    assert words.endswith(" 3 b 1")


def test_top_1_leads_the_report_of_few_classes_and_mt5r_that_of_many(learnt, trained, tmp_path):
    for toy, metric in ((learnt, "Top-1"), (trained, "MT5R")):
        cli("report", "--work", toy.work, "--data", tmp_path, "--out", out := tmp_path / "a.html")
        assert re.search("<caption>(.*?)<", out.read_text())[1] == f"{metric} against the baseline"
        assert out.read_text().count('class="confusion"') == 3
