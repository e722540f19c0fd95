"""Finding sources, refusing bad ones for their true reason, and knowing them by content."""

import os
import shutil
import tarfile
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tapjepa.core.data.annotations import Annotations, VideoInfo
from tapjepa.core.data.labels import LabelSpace
from tapjepa.core.errors import VideoError
from tapjepa.extract.video.augment import evaluation_pixels
from tapjepa.extract.video.sources.identity import content_id
from tapjepa.extract.video.sources.source import Source, find_sources, first_whole
from tests import videos
from tests.encodings import Encoding, x264
from tests.videos import idle, number_in, numbered


def chosen(root, video_id="cam", info=None, other_ids=()):
    listed = Annotations({}, LabelSpace({"action": ["any"]}), {video_id: info} if info else {})
    (source,) = first_whole(find_sources([root], [video_id, *other_ids], listed)[video_id], idle)
    return source


def number_at(source, seconds):
    reader = source.open(idle)
    (image,) = reader.read(reader.timeline.pick([round(seconds * 10**9)]).frames)
    return number_in(evaluation_pixels(image, 112))


def write_images(folder, pattern, first=1, count=20):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.fromarray(numbered(number)).save(folder / pattern.format(first + number))
    return folder


@pytest.mark.parametrize("suffix", ["MTS", "ts", "m2ts", "3gp", "flv", "mpg", "wmv"])
def test_containers_are_found_and_read(tmp_path, suffix):
    Encoding(suffix.lower(), "mpeg4" if suffix != "flv" else "flv", slots=range(50)).write(
        tmp_path / f"cam.{suffix}"
    )
    assert number_at(chosen(tmp_path, info=VideoInfo(2.0, 25.0)), 1.01) == 25


@pytest.mark.parametrize("name", ["cam.ogv", "cam.nut", "cam.h264"])
@pytest.mark.parametrize("renamed", [False, True])
def test_other_containers_are_refused_as_such(tmp_path, name, renamed):
    codec = "libvpx" if name == "cam.ogv" else "libx264"
    Encoding(codec=codec, slots=range(30)).write(tmp_path / name)
    if renamed:
        (tmp_path / name).rename(tmp_path / "cam.mp4")
    with pytest.raises(VideoError, match="is in a container that is not read; those that are: MP4"):
        chosen(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cam.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nother.ts\n#EXT-X-ENDLIST\n"),
        ("cam.mp4", "ffconcat version 1.0\nfile other.ts\n"),
    ],
)
def test_a_file_that_points_at_others_is_refused(tmp_path, name, text):
    x264(suffix="ts").write(tmp_path / "other.ts")
    (tmp_path / name).write_text(text)
    with pytest.raises(VideoError, match="is a playlist"):
        chosen(tmp_path)


def test_what_is_no_video_is_named(tmp_path):
    (tmp_path / "cam.txt").write_text("notes")
    with pytest.raises(VideoError, match="is missing"):
        chosen(tmp_path)
    (tmp_path / "cam.mp4").write_text("a partial download")
    with pytest.raises(VideoError, match="is truncated or is not a video"):
        chosen(tmp_path)


def test_a_codec_that_has_no_decoder_is_named(tmp_path):
    Encoding("avi", "msmpeg4", slots=range(5)).write(path := tmp_path / "cam.avi")
    path.write_bytes(path.read_bytes().replace(b"MP43", b"QQQQ"))
    with pytest.raises(VideoError, match="codec that FFmpeg cannot decode"):
        chosen(tmp_path)


def test_tags_that_are_not_utf_8_do_no_harm(tmp_path):
    encoding = x264(suffix="avi", prepare=lambda stream: stream.metadata.update(title="cafe!"))
    encoding.write(path := tmp_path / "cam.avi")
    assert b"cafe!" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    assert number_at(chosen(tmp_path), 1) == 25


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi", "mpg"])
def test_a_video_must_have_its_listed_length_within_a_fifth_of_a_second(tmp_path, suffix):
    x264("bframes=0", suffix=suffix).write(path := tmp_path / f"cam.{suffix}")
    for seconds in 3.85, 4.15:
        assert chosen(tmp_path, info=VideoInfo(seconds, 25.0)).path == path
    for seconds in 3.75, 4.25, 4.9:
        with pytest.raises(VideoError, match=f"lasts 4.00 s, not the {seconds:.2f} s listed"):
            chosen(tmp_path, info=VideoInfo(seconds, 25.0))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_the_listed_length_may_be_the_containers(tmp_path, suffix):
    x264(suffix=suffix, sound_lead=1).write(path := tmp_path / f"cam.{suffix}")
    for seconds in 4, 5:
        assert chosen(tmp_path, info=VideoInfo(seconds, 25.0)).path == path
    with pytest.raises(VideoError, match=r"lasts 4\.00 s"):
        chosen(tmp_path, info=VideoInfo(4.5, 25.0))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_copy_that_lacks_its_beginning_is_bad_though_it_keeps_its_stamps(tmp_path, suffix):
    x264(suffix=suffix, slots=range(23, 100)).write(tmp_path / f"cam.{suffix}")
    with pytest.raises(VideoError, match=r"lasts 3\.08 s, not the 4\.00 s listed"):
        chosen(tmp_path, info=VideoInfo(4.0, 25.0))


def test_a_truncated_mkv_is_bad_though_its_header_has_the_listed_length(tmp_path):
    x264(suffix="mkv").write(path := tmp_path / "cam.mkv")
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(VideoError, match=r"not the 4\.00 s listed"):
        chosen(tmp_path, info=VideoInfo(4.0, 25.0))


@pytest.mark.parametrize("suffix", ["ts", "mpg"])
def test_joined_recordings_have_the_sum_of_their_lengths(tmp_path, suffix):
    x264("bframes=0", suffix=suffix).write(path := tmp_path / f"cam.{suffix}")
    path.write_bytes(3 * path.read_bytes())
    assert number_at(chosen(tmp_path, info=VideoInfo(12.0, 25.0)), 9.02) == 25
    with pytest.raises(VideoError, match=r"not the 4\.00 s listed"):
        chosen(tmp_path, info=VideoInfo(4.0, 25.0))


@pytest.mark.parametrize("suffix", ["ts", "mkv"])
def test_slow_b_frames_are_no_second_recording(tmp_path, suffix):
    x264("bframes=3:b-adapt=0", suffix=suffix, rate=1, slots=range(20)).write(
        path := tmp_path / f"cam.{suffix}"
    )
    assert chosen(tmp_path, info=VideoInfo(20.0, 1.0)).path == path


def test_holes_make_a_video_bad_but_black_uncompressed_frames_do_not(tmp_path):
    black = Encoding("avi", "rawvideo", pixel_format="bgr24", slots=range(30))
    black.write(tmp_path / "dark.avi", lambda number: 0 * numbered(number))
    assert number_at(chosen(tmp_path, "dark"), 1) == 0
    x264().write(path := tmp_path / "cam.mp4")
    for frame in range(30, 45):
        videos.damage_packet(path, frame, values=(0, 1))
    with pytest.raises(VideoError, match="only partly fetched"):
        chosen(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "first"),
    [("img_{:05}.jpg", 1), ("{:04}.jpg", 1), ("{}.png", 0), ("cam2-{:03}.JPEG", 1), ("{}.bmp", 1)],
)
def test_numbered_images_are_found_and_read(tmp_path, pattern, first):
    folder = write_images(tmp_path / "a" / "cam", pattern, first)
    write_images(folder, "._" + pattern, first)
    write_images(folder, "thumbnail{}.jpg", count=1)
    write_images(folder, "flow_x_{:05}.jpg")
    assert number_at(chosen(tmp_path, info=VideoInfo(2.0, 10.0)), 1.25) == 12
    with tarfile.open(tar := tmp_path / "cam.tar", "w") as archive:
        archive.add(folder, "cam")
    assert number_at(Source("cam", tar, "tar", fps=10), 1.25) == 12


def test_numbered_stills_do_not_hide_the_videos_beside_them(tmp_path):
    write_images(tmp_path, "frame_{}.jpg", count=30)
    (tmp_path / "deeper").mkdir()
    x264(slots=range(5)).write(path := tmp_path / "deeper/cam.mp4")
    assert chosen(tmp_path).path == path


@pytest.mark.parametrize(
    ("series", "message"),
    [
        ([("{}.jpg", 5)], "numbers its frames from 5, not from 0 or 1"),
        ([("{}.jpg", 0), ("{}.jpg", 22)], "lacks 2 frames, in holes from frame 20"),
        ([("left{}.jpg", 1), ("right{}.jpg", 1)], r"several series of images, such as left\*\.jpg"),
        ([("flow_x_{}.jpg", 1)], "optical flow"),
    ],
)
def test_images_that_are_not_one_whole_series_are_refused(tmp_path, series, message):
    for pattern, first in series:
        write_images(tmp_path / "cam", pattern, first)
    with pytest.raises(VideoError, match=message):
        chosen(tmp_path, info=VideoInfo(2.0, 10.0))


def test_the_rate_of_images_is_stated_or_checked(tmp_path):
    folder = videos.write_folder(tmp_path / "P01_101", range(50))
    with pytest.raises(VideoError, match=r"rate is not known\. Give `--fps`"):
        Source("P01_101", folder, "folder").open(idle)
    with pytest.raises(VideoError, match=r"has 50 frames, but 5\.00 s at 50 fps need 250"):
        Source("P01_101", folder, "folder", VideoInfo(5.0, 50.0)).open(idle)
    with pytest.raises(VideoError, match="positive frame rate"):
        Source("P01_101", folder, "folder", fps=float("nan")).open(idle)
    assert number_at(Source("P01_101", folder, "folder", fps=10), 4) == 40
    for fps, rate in {29.97: Fraction(30000, 1001), 1: 1, 0.5: Fraction(1, 2), 12.5: 12.5}.items():
        assert 1 / Source("v", folder, "folder", fps=fps).open(idle).timeline.tick_seconds == rate


def test_slow_images_may_lack_no_more_time_than_a_video(tmp_path):
    videos.write_folder(tmp_path / "cam", range(45))
    assert chosen(tmp_path, info=VideoInfo(4.7, 10.0)).kind == "folder"
    with pytest.raises(VideoError, match="has 45 frames"):
        chosen(tmp_path, info=VideoInfo(5.0, 10.0))


def test_images_are_shown_upright_and_in_eight_bits(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(numbered(7))).save(tmp_path / "1.png", exif=exif)
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "2.png")
    turned, deep = Source("v", tmp_path, "folder", fps=1).open(idle).read([0, 1])
    assert np.array_equal(turned, numbered(7))
    assert np.array_equal(deep, np.full((4, 4, 3), 128))


def test_a_rival_or_a_falling_back_is_named(tmp_path):
    for folder in "abcd":
        (tmp_path / folder).mkdir()
    x264(slots=range(10)).write(good := tmp_path / "b/cam.mp4")
    shutil.copy(good, tmp_path / "c/cam.MP4")
    videos.write_tar(tmp_path / "a/cam.tar", range(10))
    assert chosen(tmp_path).passed_over == ()

    (broken := tmp_path / "a/cam.mp4").write_bytes(good.read_bytes()[:500])
    x264(slots=range(11)).write(rival := tmp_path / "d/CAM.mp4")
    source = chosen(tmp_path)
    assert source.path == good
    fallen, ambiguous = source.passed_over
    assert fallen.startswith(f"{broken} is truncated")
    assert ambiguous == f"{rival} has the same name and other content"


def test_a_name_in_another_letter_case_is_named_and_never_taken_from_its_owner(tmp_path):
    x264(slots=range(10)).write(path := tmp_path / "CAM.mp4")
    assert chosen(tmp_path).passed_over == (f"{path} has the name only in another letter case",)
    with pytest.raises(VideoError, match="is missing"):
        chosen(tmp_path, other_ids=["CAM"])


def test_content_ids_never_change(tmp_path):
    (small := tmp_path / "small.mp4").write_bytes(b"abc")
    (large := tmp_path / "large.mp4").write_bytes(bytes(range(251)) * 70_000)
    (folder := tmp_path / "frames").mkdir()
    for number in range(1, 201):
        (folder / f"{number}.jpg").write_bytes(bytes(range(number)) * 200)
    assert [content_id(path) for path in (small, large, folder)] == [
        "06f342768a6379486d6dab37fd8a2ee9",
        "c597b9eb957105892a3ea8f5b521e00c",
        "4834ff640c46fb8cdbcadb630c41b838",
    ]


@pytest.mark.parametrize("size", [16 * 2**20, 2**30])
def test_a_content_id_follows_the_bytes_and_not_the_name(tmp_path, size):
    (path := tmp_path / "a.mp4").touch()
    os.truncate(path, size)
    ids = [content_id(path)]
    for position in 0, size // 3 + 1, size - 1, size:
        with path.open("r+b") as file:
            file.seek(position)
            file.write(b"x")
        ids.append(content_id(path))
    assert len(set(ids)) == 5
    os.utime(moved := path.rename(tmp_path / "b.mkv"), (0, 0))
    assert content_id(moved) == ids[-1]


def test_a_folders_content_id_follows_its_images(tmp_path):
    folder = write_images(tmp_path / "a", "{}.png")
    renamed = write_images(tmp_path / "b", "img_{:04}.png")
    (renamed / "notes.txt").write_text("no image")
    assert content_id(renamed) == content_id(folder)
    shutil.copy(folder / "1.png", folder / "11.png")
    assert content_id(folder) != content_id(renamed)
