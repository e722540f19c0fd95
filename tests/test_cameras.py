"""What real cameras do to a stream: clocks that jump, lost packets, pauses and held frames."""

import io
import math
import random
import threading
import time
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pytest

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.data.windows import SECOND_NS, View, Window
from tapjepa.extract.video import clips
from tapjepa.extract.video.decoding.decoder import Decoder
from tapjepa.inference.times import PredictionSchedule, Times
from tests import videos
from tests.encodings import Trickle, x264
from tests.test_prediction import frames_of

PIXELS = videos.numbered(0)
INDEX_FIRST = {"movflags": "faststart"}


def recording(path, slots, last_slots=1, keyframe_every=24):
    """A video at 10 fps that can also be piped. Its last frame lasts `last_slots`."""
    params = f"bframes=0:keyint={keyframe_every}:min-keyint={keyframe_every}"
    muxing = INDEX_FIRST if path.suffix == ".mp4" else {}
    encoding = x264(params, suffix=path.suffix[1:], rate=10, slots=slots, muxing=muxing)
    encoding.last_slots = last_slots
    encoding.write(path)
    return path


def piped(path):
    return Trickle(path.read_bytes(), most=4096)


def from_file_and_pipe(model, path, **times):
    predictions = model.predict(path, **times)
    assert model.predict(piped(path), **times) == predictions
    return predictions


def starts(predictions):
    return [prediction.at for prediction in predictions]


@pytest.mark.parametrize("seed", range(8))
def test_jumps_are_skipped_and_stills_are_not_in_a_file_a_pipe_and_watch(
    model, tmp_path, capsys, seed
):
    rng = random.Random(seed)
    steps = [1] * 30 + [rng.randint(20, 150), rng.randint(6001, 40_000), rng.choice([3, 6001])]
    slots = np.cumsum([0, 1, 1, *rng.sample(steps, len(steps))]).tolist()
    path = recording(tmp_path / f"v.{['ts', 'mkv', 'mp4', 'flv'][seed % 4]}", slots)
    jumps = [(before, after) for before, after in pairwise(slots) if after - before > 6000]
    cutoffs = [
        slot
        for slot in range(10, slots[-1] + 1, 20)
        if not any(before < slot < after for before, after in jumps)
    ]

    predictions = from_file_and_pipe(model, path, every=2)
    assert starts(predictions) == [cutoff / 10 + 1 for cutoff in cutoffs]
    for cutoff, prediction in zip(cutoffs, predictions, strict=True):
        assert prediction.frame_times[-1] == max(slot for slot in slots if slot <= cutoff) / 10
    camera = [(s / 10, pixels) for s, (_, pixels) in zip(slots, frames_of(path), strict=True)]
    assert list(model.watch(camera, every=2)) == predictions
    assert capsys.readouterr().err.count("The clock jumps") == 3 * len(jumps)


def test_ten_minutes_without_a_frame_are_still_no_jump(model, capsys):
    predictions = model.watch([(0, PIXELS), (600, PIXELS)], every=200)
    assert starts(predictions) == [200, 400, 600]
    assert "jump" not in capsys.readouterr().err


@pytest.mark.parametrize("live", [False, True])
def test_a_clock_that_is_set_to_the_date_is_not_stepped_through(model, capsys, live):
    date = 1_800_000_000
    camera = [(offset + n / 10, PIXELS) for offset in (0, date) for n in range(25)]
    found = starts(model.watch(camera, live=live))
    expected = [1, 2, 3, date + 1, date + 2, date + 3]
    assert found == [at for at in expected if at in found or not live]
    assert found[-1] == date + 3
    assert "jumps from 2.400 s to 1800000000.000 s" in capsys.readouterr().err


def test_a_clock_that_is_set_back_follows_on_as_in_a_file(model, tmp_path, capsys):
    part = recording(tmp_path / "part.ts", range(25))
    (path := tmp_path / "v.ts").write_bytes(part.read_bytes() * 2)
    camera = [(n % 25 / 10, pixels) for n, (_, pixels) in enumerate(frames_of(path))]
    predictions = list(model.watch(camera))
    assert starts(predictions) == [1, 2, 3, 4, 5]
    assert predictions == from_file_and_pipe(model, path, every=1)
    assert "goes back from 2.400 s to 0.000 s" in capsys.readouterr().err


def test_the_scan_skips_a_jump_too_and_a_named_time_does_not():
    window, scan = Window(4, Fraction(8), SECOND_NS, seed=0), View("scan", 2 * SECOND_NS)
    schedule = PredictionSchedule([50 * SECOND_NS], Times(every=3), window, scan)
    schedule.breaks.note_step(4 * SECOND_NS, 1000 * SECOND_NS)
    schedule.breaks.note_end(1001 * SECOND_NS, 1001 * SECOND_NS)
    found = [(c.view.kind, window.cutoff_ns(c) / SECOND_NS) for c in schedule.clips(0)]
    # The prediction at the cut-off 2 is also the scan's clip there.
    assert found == [
        *[("evaluation", 2), ("scan", 4), ("evaluation", 49)],
        *[("scan", 1000), ("evaluation", 1001)],
    ]


@pytest.mark.parametrize("seed", range(6))
def test_damage_blinds_the_model_until_the_next_keyframe(model, tmp_path, capsys, seed):
    rng = random.Random(seed)
    lost = [0, 100, *rng.sample(range(1, 130), 4)][seed]
    path = recording(tmp_path / "v.mp4", range(170), keyframe_every=150)
    videos.damage_packet(path, lost)
    intact = [frame for frame in range(170) if not lost <= frame < 150]

    def seen(slot):
        return max((frame for frame in intact if frame <= slot), default=-math.inf)

    cutoffs = [slot for slot in range(0, 170, 10) if slot - seen(slot) <= 10]
    predictions = from_file_and_pipe(model, path, every=1)
    assert starts(predictions) == [cutoff / 10 + 1 for cutoff in cutoffs]
    for cutoff, prediction in zip(cutoffs, predictions, strict=True):
        frames = [max(seen(cutoff - 1.25 * back), intact[0]) for back in (3, 2, 1, 0)]
        assert prediction.frame_times == [frame / 10 for frame in frames]
    notices = capsys.readouterr().err
    assert notices.count(f"blind from {(lost - 1) / 10:.3f} s") == (2 if lost else 0)
    assert notices.count("sees again at 15.000 s") == (2 if lost else 0)


@pytest.mark.parametrize("seed", range(4))
def test_a_lost_transport_packet_blinds_the_model_though_the_decoder_misses_it(
    model, tmp_path, seed
):
    path = recording(tmp_path / "v.ts", range(60), keyframe_every=50)
    with av.open(path) as container:
        positions = [packet.pos for packet in container.demux(video=0)]
    content, lost = path.read_bytes(), positions[random.Random(seed).randint(13, 18)]
    path.write_bytes(content[:lost] + content[lost + 188 :])
    assert starts(from_file_and_pipe(model, path, every=1)) == [1, 2, 3, 6]


def test_a_named_time_in_a_blind_stretch_has_true_frame_times_or_is_refused(model, tmp_path):
    path = recording(tmp_path / "v.mp4", range(170), keyframe_every=150)
    videos.damage_packet(path, 5)
    late, blind = from_file_and_pipe(model, path, at=[16, 8])
    assert blind.frame_times == [0.4] * 4
    assert late.frame_times == [0.4, 0.4, 0.4, 15]
    for source in (path, piped(path)):
        with pytest.raises(TapJepaError, match=r"after 0\.400 s, so the model is blind in .* 15 s"):
            model.predict(source, 15)


def test_a_files_answers_keep_their_order_where_few_clips_fit_in_memory(
    model, tmp_path, monkeypatch
):
    path = recording(tmp_path / "v.mp4", range(15))
    monkeypatch.setattr(clips, "OPEN_CLIP_BYTES", 1)
    predictions = model.predict(path, at=[2.1, 1.3], every=0.2)
    assert starts(predictions) == [2.1, 1.3, 1, 1.2, 1.4, 1.6, 1.8, 2, 2.2, 2.4]
    assert predictions[2:] == model.predict(piped(path), every=0.2)


@pytest.mark.parametrize("suffix", ["mkv", "mp4"])
def test_a_held_last_frame_is_predicted_from_until_it_ends(model, tmp_path, suffix):
    path = recording(tmp_path / f"v.{suffix}", range(20), last_slots=41)
    predictions = from_file_and_pipe(model, path, every=1)
    assert starts(predictions) == [1, 2, 3, 4, 5, 6]
    assert from_file_and_pipe(model, path, at=6) == predictions[-1:]
    assert predictions[-1].frame_times == [1.9] * 4


@pytest.mark.parametrize("suffix", ["mkv", "ts"])
def test_a_last_frame_that_follows_a_still_is_not_taken_to_be_held(model, tmp_path, suffix):
    path = recording(tmp_path / f"v.{suffix}", [*range(10), 45])
    assert starts(from_file_and_pipe(model, path, every=1)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "expected", "notice"),
    [
        ("clock_jump.ts", [*range(1, 6), *range(3601, 3606)], "jumps from 4.900 s to 3600.000 s"),
        ("lost_packet.ts", [1, 2, *range(21, 27)], "blind from 0.400 s"),
        ("held_last_frame.mkv", list(range(1, 25)), ""),
    ],
)
def test_recordings_from_other_tools(shared, model, capsys, name, expected, notice):
    assert starts(from_file_and_pipe(model, shared / "cases" / name, every=1)) == expected
    assert notice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([(0, PIXELS)] * 3000, "over 20 frames have the time 0.0"),
        ([(n // 30, PIXELS) for n in range(90)], "over 20 frames have the time 0.0"),
        (None, "iterable of .* not None"),
        ([None], "not as a NoneType"),
        ([(0, None)], r"uint8 \[H, W, 3\], not None"),
        ([("0.5", PIXELS)], "number of seconds .* not '0.5'"),
        ([(True, PIXELS)], "number of seconds .* not True"),
        ([(math.nan, PIXELS)], "number of seconds .* not nan"),
        ([(-1, PIXELS)], "number of seconds .* not -1"),
        ([(PIXELS, 0.5)], "number of seconds .* not array"),
    ],
)
def test_watch_names_what_is_wrong_with_its_frames(model, frames, message):
    with pytest.raises(TapJepaError, match=message):
        list(model.watch(frames))


@pytest.fixture(scope="module")
def impatient(trained):
    return tapjepa.load_model(work=trained.work, device="cpu", decode_timeout=0.5)


@pytest.mark.parametrize(("suffix", "as_source"), [("mkv", str), ("ts", str), ("mkv", piped)])
def test_a_decoder_that_hangs_is_given_up(impatient, tmp_path, monkeypatch, suffix, as_source):
    path, released = recording(tmp_path / f"v.{suffix}", range(30)), threading.Event()
    decode = Decoder.decode

    def hanging(decoder, packet, number):
        if number == 15:
            released.wait(20)
        return decode(decoder, packet, number)

    monkeypatch.setattr(Decoder, "decode", hanging)
    with pytest.raises(TapJepaError, match=r"hung its decoder for 0\.5 s"):
        impatient.predict(as_source(path), every=1)
    released.set()
    assert starts(impatient.predict(as_source(path), every=1)) == [1, 2, 3]


def test_a_camera_that_pauses_and_a_slow_decoder_have_not_hung(impatient, tmp_path, monkeypatch):
    path, decode = recording(tmp_path / "v.mkv", range(16)), Decoder.decode

    class Pausing(Trickle):
        def read(self, size):
            time.sleep(0 if self.sent else 0.8)
            return super().read(size)

    assert starts(impatient.predict(Pausing(path.read_bytes()), every=1)) == [1, 2]
    monkeypatch.setattr(Decoder, "decode", lambda *given: time.sleep(0.05) or decode(*given))
    for source in (path, io.BytesIO(path.read_bytes())):
        assert starts(impatient.predict(source, 2.5)) == [2.5]
