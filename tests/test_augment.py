import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tapjepa.extract.video.augment import Augmentation, evaluation_pixels

NOISE = np.random.default_rng(0).integers(0, 256, (270, 480, 3), np.uint8)


def test_the_evaluation_view_is_a_resize_and_then_a_centre_crop():
    frame = torch.from_numpy(NOISE).permute(2, 0, 1)[None].float()
    resized = F.interpolate(frame, (146, 259), mode="bilinear", antialias=True)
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
