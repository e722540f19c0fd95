"""The pixels of evaluation views and of training draws."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from tapjepa.extract.video.augment import Augmentation, evaluation_pixels
from tapjepa.extract.video.clips import ClipSpec, cut_clips
from tapjepa.extract.video.sources.source import Source
from tests.videos import idle

NOISE = np.random.default_rng(0).integers(0, 256, (270, 480, 3), np.uint8)


def test_the_evaluation_view_is_a_resize_and_then_a_centre_crop():
    torch = pytest.importorskip("torch")
    frame = torch.from_numpy(NOISE).permute(2, 0, 1)[None].float()
    resized = torch.nn.functional.interpolate(frame, (146, 259), mode="bilinear", antialias=True)
    expected = resized[0, :, 9:137, 66:194].permute(1, 2, 0).numpy()
    assert np.abs(evaluation_pixels(Image.fromarray(NOISE), 128) - expected).max() <= 1.01


@given(st.integers(0, 2**32))
def test_one_set_of_parameters_serves_every_frame(seed):
    augment, again = (Augmentation(np.random.default_rng(seed), 32) for _ in range(2))
    first = augment(Image.fromarray(NOISE))
    assert first.shape == (32, 32, 3)
    assert np.array_equal(first, augment(Image.fromarray(NOISE)))
    assert np.array_equal(first, again(Image.fromarray(NOISE)))


def test_parameters_follow_the_papers_distributions():
    draws = [Augmentation(np.random.default_rng(seed), 64) for seed in range(2000)]
    left, top, right, bottom = np.array([draw.crop_box((1000, 1000)) for draw in draws]).T
    areas, ratios = (right - left) * (bottom - top) / 1e6, (right - left) / (bottom - top)
    assert 0.079 < areas.min() < 0.09
    assert areas.max() > 0.95
    assert np.abs(np.log(ratios)).max() < np.log(4 / 3) + 0.01
    assert abs(np.mean([draw.flip for draw in draws]) - 0.5) < 0.04
    assert abs(np.mean([draw.erased is not None for draw in draws]) - 0.25) < 0.04
    assert abs(np.mean([len(draw.operations) for draw in draws]) - 2) < 0.1


BILINEAR, GREY = Image.Resampling.BILINEAR, (128, 128, 128)
FRAMES = [Image.fromarray(40 + NOISE[:64, start : start + 96] // 2) for start in (0, 96)]


def affine(*matrix):
    return lambda image: image.transform(
        image.size, Image.Transform.AFFINE, matrix, BILINEAR, fillcolor=GREY
    )


# Stored tokens depend on what a seed draws. These parameters are those of version 0.1.0.
DRAWS = {
    "crop-alone": (4, (24, 26, 70, 62), lambda image: image),
    "flip": (62, (49, 15, 93, 62), lambda image: np.array(image)[:, ::-1]),
    "autocontrast": (28, (3, 18, 46, 54), ImageOps.autocontrast),
    "equalise": (46, (7, 1, 67, 64), ImageOps.equalize),
    "invert": (109, (5, 21, 40, 60), lambda image: 255 - np.array(image)),
    "rotate": (0, (11, 5, 42, 29), lambda image: image.rotate(21, BILINEAR, fillcolor=GREY)),
    "posterise": (283, (24, 7, 53, 39), lambda image: np.array(image) & 0b11000000),
    "solarise": (117, (15, 8, 41, 32), lambda image: ImageOps.solarize(image, 77)),
    "colour": (554, (45, 1, 95, 64), lambda image: ImageEnhance.Color(image).enhance(1.63)),
    "contrast": (74, (6, 14, 57, 53), lambda image: ImageEnhance.Contrast(image).enhance(1.63)),
    "brightness": (
        45,
        (54, 24, 84, 50),
        lambda image: ImageEnhance.Brightness(image).enhance(1.63),
    ),
    "sharpness": (148, (11, 16, 48, 49), lambda image: ImageEnhance.Sharpness(image).enhance(0.37)),
    "shear-across": (14, (39, 12, 81, 62), affine(1, -0.21, 0, 0, 1, 0)),
    "shear-down": (10, (13, 1, 86, 59), affine(1, 0, 0, -0.21, 1, 0)),
    "shift-across": (349, (7, 0, 80, 63), affine(1, 0, -10.08, 0, 1, 0)),
    "shift-down": (135, (20, 6, 65, 55), affine(1, 0, 0, 0, 1, -10.08)),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    for number, frame in enumerate(FRAMES):
        frame.save(folder / f"{number}.png")
    return Source("v", folder, "folder", fps=1)


def drawn(source, seed, **options):
    order = ClipSpec(0, [0, 10**9], 32, np.random.SeedSequence(seed), **options)
    (clip,) = cut_clips(source, [order], True, idle)
    return clip.pixels.astype(int)


def crops(box):
    return [frame.resize((32, 32), BILINEAR, box) for frame in FRAMES]


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_a_random_crop_and_then_its_operation(source, name):
    seed, box, operation = DRAWS[name]
    expected = [np.array(operation(crop)) for crop in crops(box)]
    assert np.abs(drawn(source, seed) - expected).max() <= 1


def test_erasing_puts_the_same_noise_on_every_frame_after_the_other_operations(source):
    pixels = drawn(source, 426)
    expected = 255 - np.array(crops((12, 10, 50, 51)))[:, :, ::-1]
    erased = np.zeros((32, 32), bool)
    erased[6:30, 21:32] = True
    assert np.array_equal(pixels[:, ~erased], expected[:, ~erased])
    first, second = pixels[:, erased]
    assert np.array_equal(first, second)
    assert first.mean(axis=0) == pytest.approx([124, 116, 104], abs=10)
    assert first.std(axis=0) == pytest.approx([57, 57, 57], abs=8)


def test_forbidding_the_flip_changes_nothing_else(source):
    assert np.array_equal(drawn(source, 62, may_flip=False), crops((49, 15, 93, 62)))
    flipped, upright = drawn(source, 48), drawn(source, 48, may_flip=False)
    assert np.array_equal(upright[:, 16:], flipped[:, 16:, ::-1])
    assert np.array_equal(upright[:, 9:16, :7], flipped[:, 9:16, :7])


def test_views_of_one_frame_each_get_their_own_crop(source):
    orders = [
        ClipSpec(0, [0], 56),
        ClipSpec(1, [0], 32, np.random.SeedSequence(4)),
        ClipSpec(2, [0], 28),
    ]
    large, draw, small = (clip.pixels[0] for clip in cut_clips(source, orders, True, idle))
    assert np.array_equal(large, np.array(FRAMES[0])[4:60, 20:76])
    assert np.array_equal(draw, crops((24, 26, 70, 62))[0])
    assert np.array_equal(small, np.array(FRAMES[0].resize((48, 32), BILINEAR))[2:30, 10:38])
