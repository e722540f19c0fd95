"""Predicting from frames as they arrive."""

import io
import json
import select
import signal
import subprocess
import time
import tracemalloc
from dataclasses import asdict
from itertools import count, islice

import av
import numpy as np
import pytest
from PIL import Image

from tapjepa import TapJepaError
from tapjepa.inference.session import Session
from tests import videos
from tests.test_prediction import frames_of
from tests.toys import (
    command,
)


def as_transport_stream(path):
    with av.open(path) as old, av.open(out := io.BytesIO(), "w", format="mpegts") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size:
                packet.stream = stream
                new.mux(packet)
    return out.getvalue()


@pytest.mark.parametrize("every", [0.3, 1.0, 1.5])
def test_watch_arrays_and_pipes_give_the_predictions_of_the_file(trained, model, every):
    expected = model.predict(video := trained.video("P04_101"), every=every)
    assert len({prediction.verb[0].score for prediction in expected}) == len(expected) > 2
    assert list(model.watch(frames_of(video), every=every)) == expected
    assert (
        model.predict(np.stack([pixels for _, pixels in frames_of(video)]), every=every, fps=25)
        == expected
    )
    assert model.predict(io.BytesIO(as_transport_stream(video)), every=every) == expected


def test_an_array_alone_gives_the_action_after_its_last_frame(trained, model):
    frames = np.stack([pixels for _, pixels in frames_of(trained.video("P04_101"))])
    assert model.predict(frames[:51], fps=25) == model.predict(trained.video("P04_101"), 3)


def test_watch_answers_before_it_reads_past_the_cut_off_and_a_buffer_may_be_reused(trained, model):
    read, buffer = [], np.empty((64, 96, 3), np.uint8)

    def camera():
        for seconds, pixels in frames_of(trained.video("P04_101")):
            read.append(seconds)
            buffer[:] = pixels
            yield seconds, buffer

    expected = model.predict(trained.video("P04_101"), every=0.5)
    for ours, theirs in zip(model.watch(camera(), every=0.5), expected, strict=True):
        assert ours == theirs
        assert read[-1] <= ours.at - 1 + 0.04


def test_a_piped_stream_is_answered_although_it_pauses_before_the_action(trained, model):

    data = as_transport_stream(video := trained.video("P04_101"))
    with av.open(io.BytesIO(data)) as container:
        positions = [packet.pos for packet in container.demux(video=0) if packet.size]
    line = command("predict", "-", "--every=2", "--work", trained.work, "--json", "--device=cpu")
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        answers, sent = [], 0
        # At 25 fps, these are the frames just before 2 s and 4 s.
        for pause in (positions[49], positions[99]):
            process.stdin.write(data[sent:pause])
            process.stdin.flush()
            assert select.select([process.stdout], [], [], 120)[0]
            answers.append(json.loads(process.stdout.readline()))
            sent = pause
        assert process.communicate(data[sent:])[0] == b""
    assert answers == [asdict(prediction) for prediction in model.predict(video, every=2)]


def test_live_skips_to_keep_up_and_says_so_and_otherwise_none_is_skipped(
    model, monkeypatch, capsys
):
    """The model is held up until the source is two seconds further on."""
    answer, now = Session._answer, [0.0]

    def slow_answer(session, at, *rest):
        while now[0] < min(at + 1, 19.9):
            time.sleep(0.001)
        return answer(session, at, *rest)

    def camera():
        for number in range(200):
            now[0] = number / 10
            time.sleep(0.004)
            yield now[0], videos.numbered(number)

    assert len(list(model.watch(camera(), every=0.5))) == 40
    monkeypatch.setattr(Session, "_answer", slow_answer)
    times = [prediction.at for prediction in model.watch(camera(), every=0.5, live=True)]
    assert times == sorted(times)
    assert times[-1] == 20.5
    assert len(times) < 15
    assert f"Skipped {40 - len(times)} predictions" in capsys.readouterr().err


def test_memory_is_flat_over_an_hour(model):
    pixels = videos.numbered(0)
    predictions = model.watch(((number / 2, pixels) for number in count()), every=30)
    list(islice(predictions, 20))
    tracemalloc.start()
    (last,) = islice(predictions, 99, 100)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert last.at == 3600
    # Keeping even one small crop for each prediction would take 300 kB.
    assert grown < 200_000


@pytest.mark.parametrize("live", [[], ["--live"]])
def test_ctrl_c_ends_a_stream_that_has_paused_and_keeps_its_timeline(trained, tmp_path, live):
    data, timeline = as_transport_stream(trained.video("P04_101")), tmp_path / "timeline.png"
    line = command("predict", "-", "--every=4", "--work", trained.work, "--json", "--device=cpu")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*line, *live, f"--timeline={timeline}"], **pipes) as process:
        process.stdin.write(data)
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["at"] == 4
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert b"Traceback" not in process.stderr.read()
    assert Image.open(timeline).format == "PNG"


def test_a_range_needs_a_step_and_a_frame_needs_a_time(model):
    frames = np.zeros((8, 32, 32, 3), np.uint8)
    assert model.predict(frames, fps=np.float32(8)) == model.predict(frames, fps=8)
    with pytest.raises(TapJepaError, match="needs --every"):
        model.predict(frames, fps=8, start=2)
    for source in (frames, [(None, frames[0])]):
        with pytest.raises(TapJepaError, match="with its time"):
            next(model.watch(source))
