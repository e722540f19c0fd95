import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapjepa import TapJepaError
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.data.tables import timestamp_ns
from tapjepa.core.data.windows import EVALUATION
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.work import AnnotationsDocument


def as_json(folder):
    return AnnotationsDocument(annotations=read_annotations(folder)).to_bytes()


def with_rows(change):
    return lambda text: "\n".join(change(*text.splitlines()))


AS_PEOPLE_SAVE_THEM = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "upper case": str.upper,
    "lower case": str.lower,
    "short hours": lambda text: text.replace("00:00:", "0:00:"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n,,\n\n"),
    "title": lambda text: "My annotations\n\n" + text,
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "reversed rows": with_rows(lambda header, *rows: [header, *rows[::-1]]),
}


@pytest.mark.parametrize("variant", AS_PEOPLE_SAVE_THEM)
def test_files_as_people_save_them_read_as_clean_ones(toy, variant):
    clean = as_json(toy.annotations)
    for path in toy.annotations.iterdir():
        path.write_bytes(AS_PEOPLE_SAVE_THEM[variant](path.read_text()).encode())
    assert as_json(toy.annotations) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("P01_101,00:00:02.26", "P01_101,00:02.3", "row 4: start_timestamp '00:02.3' is not hours"),
        ("P01_101,00:00:02.26", "P01_101,00:10:02.26", "row 4: P01_101_2 starts at 602.26 s, past"),
        ("P01_101_2,", "P01_101_1,", "row 4: narration_id P01_101_1 repeats row 3"),
        (
            "P01_101_2,P01,P01_101",
            "P01_101_2,P01,../../x",
            "row 4: video_id '../../x' is not an id",
        ),
        ("P01_101_2,P01,", "P01_101_2,P01,,", "row 4: 9 cells under 8 columns"),
        ("P01_101_2,", '"P01_101_2,', "row 4: a quote is left open"),
        ("verb_class", "verb_id", "no header row with the column verb_class"),
    ],
)
def test_an_ambiguous_file_is_refused_by_row_and_cause(toy, old, new, message):
    toy.edit("train", old, new)
    with pytest.raises(TapJepaError, match=f"EPIC_100_train.csv.*{re.escape(message)}"):
        read_annotations(toy.annotations)


def test_another_projects_30_fps_csv_is_refused(toy):
    path = toy.annotations / "EPIC_100_train.csv"
    header, *rows = (line.split(",") for line in path.read_text().splitlines())
    for row in rows:
        row[5] = str(round(float(row[3][6:]) * 30))
    path.write_text("\n".join(map(",".join, [header, *rows])))
    with pytest.raises(TapJepaError, match="30 fps, so this is another project's"):
        read_annotations(toy.annotations)
    path.write_text("00000, P01_01, 0000000004, 0000000101, 3, 3, 2413\n")
    with pytest.raises(TapJepaError, match="30 fps"):
        read_annotations(toy.annotations)


def test_times_that_lost_their_fractions_are_refused(toy):
    path = toy.annotations / "EPIC_100_train.csv"
    path.write_text(re.sub(r"\.\d\d", "", path.read_text()))
    with pytest.raises(TapJepaError, match="dropped the fractions"):
        read_annotations(toy.annotations)


def test_a_label_outside_ones_own_classes_is_refused(toy):
    (toy.annotations / "EPIC_100_verb_classes.csv").write_text("id,key\n0,lift\n1,drop\n")
    with pytest.raises(TapJepaError, match="past the last class, 1"):
        read_annotations(toy.annotations)


@given(st.integers(0, 99 * 360_000))
def test_timestamps_are_exact(hundredths):
    minutes, rest = divmod(hundredths, 6000)
    text = f"{minutes // 60}:{minutes % 60:02}:{rest // 100:02}.{rest % 100:02}"
    assert timestamp_ns(text) == hundredths * 10**7


def test_the_official_tables_have_the_known_counts(shared):
    splits = read_annotations(shared / "data/annotations").splits
    assert [len(actions) for actions in splits.values()] == [67_217, 9_668, 13_092]
    legal = [Recipe().window.has_frame(splits[s], EVALUATION, {}) for s in ("validation", "test")]
    assert [(~some).sum() for some in legal] == [27, 10]
