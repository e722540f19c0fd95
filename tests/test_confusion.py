import csv
import io
import json

import numpy as np
from sklearn.metrics import confusion_matrix

from tapjepa.commands.compare import confusion
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import LabelSpace
from tapjepa.fuse.figures.confusion import confusions
from tapjepa.fuse.results import Results


def results_of(true, guessed):
    """Two people with a video each. The balanced ranking always answers with class 0."""
    count, people = len(true), [f"person{row % 2}" for row in range(len(true))]
    times = np.arange(count)
    actions = Actions(
        list(map(str, times)), people, people, times, times, {"action": np.array(true)}
    )
    plain = np.array(guessed)[:, None]
    return Results(actions, {"action": plain}, {"action": np.zeros_like(plain)})


def test_the_counts_are_those_of_scikit_learn_with_frequent_classes_first():
    rng = np.random.default_rng(0)
    true, guessed = np.repeat([2, 0, 3], [30, 20, 10]), rng.integers(4, size=60)
    matrix = confusions(results_of(true, guessed), LabelSpace({"action": list("abcde")}))["action"]
    assert matrix.names == ["c", "a", "d", "b"]
    assert np.array_equal(matrix.counts, confusion_matrix(true, guessed, labels=[2, 0, 3, 1]))


def test_rare_classes_share_a_row_and_a_column_whose_name_is_no_classs():
    results = results_of([1, 1, 1, 3, 3, 0, 2], [1, 1, 2, 3, 1, 2, 3])
    space = LabelSpace({"action": ["a", "other", "c", "d"]})
    matrix = confusions(results, space, most=2)["action"]
    assert matrix.names == ["other", "d", "(other)"]
    assert matrix.counts.tolist() == [[2, 0, 1], [1, 1, 0], [0, 1, 1]]


def test_every_format_has_the_counts_and_keeps_names_as_text():
    runs = [("a_b", results_of([0, 0, 1], [0, 1, 1]), LabelSpace({"action": ["=1+1", "50% & up"]}))]
    assert confusion.as_text(runs).splitlines()[-4:] == [
        "Action, a_b",
        "               1   2",
        "1   =1+1       1   1",
        "2   50% & up   0   1",
    ]
    (entry,) = json.loads(confusion.as_json(runs))
    assert (entry["classes"], entry["counts"]) == (["=1+1", "50% & up"], [[1, 1], [0, 1]])
    lines = list(csv.reader(io.StringIO(confusion.as_csv(runs))))
    assert lines[3] == ["a_b", "action", "50% & up", "'=1+1", "0"]
    latex = confusion.as_latex(runs)
    assert r" & Action, a\_b & 1 & 2 \\" in latex
    assert r"2 & 50\% \& up & 0 & 1 \\" in latex
