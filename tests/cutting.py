"""Cutting clips for the tests, and the rule that says which frames they must have."""

import bisect
from fractions import Fraction

import numpy as np

from tapjepa.extract.video import clips
from tests.videos import idle

SIX_SECONDS = range(150)
# 2.001 and 3.002 put the last instant exactly on a frame at the NTSC rates; 2.14 does at 50 fps.
STARTS = ["1", "1.3", "2.001", "2.14", "3.002", "3.1", "5.7", "5.9"]


def cut(source, starts=STARTS, use_decord=True, augmented=False):
    """Eight frames at 8 fps that end 1 s before each start."""
    orders = []
    for row, start in enumerate(starts):
        last_ns = int((Fraction(start) - 1) * 10**9)
        instants = [last_ns - k * 125_000_000 for k in range(7, -1, -1)]
        seed = np.random.SeedSequence(row) if augmented else None
        orders.append(clips.ClipSpec(row, instants, 112, seed))
    found = clips.cut_clips(source, orders, use_decord, idle)
    return sorted(found, key=lambda clip: clip.key)


def due(times, start):
    """The rule, stated directly: the last frame at or before each instant, or else the first."""
    instants = [Fraction(start) - 1 - Fraction(k, 8) for k in range(7, -1, -1)]
    return [max(0, bisect.bisect_right(times, instant) - 1) for instant in instants]
