import shutil

from playwright.sync_api import sync_playwright

from tests.conftest import skip_unless_ci
from tests.toys import cli

NAME = "<img src=x onerror=alert(1)>$\\oops$"


def test_the_page_loads_in_chromium_with_no_errors_and_no_requests(fresh, tmp_path):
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
