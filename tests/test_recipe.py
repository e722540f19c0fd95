import pytest

from tapjepa import TapJepaError
from tapjepa.core.recipe import FusionSettings, Recipe
from tapjepa.core.recipe_files import SHIPPED, load_recipe
from tapjepa.core.store.layout import Layout


@pytest.mark.parametrize(("name", "megabytes"), [("paper", 32.6), ("full", 16.3), ("compact", 2.1)])
def test_shipped_recipes_have_the_designed_size(name, megabytes):
    layout = Layout.of(load_recipe(name), 1664)
    assert layout.dtype.itemsize / 1e6 == pytest.approx(megabytes, rel=0.03)


def test_default_fused_epochs_are_the_papers():
    assert list(FusionSettings().epochs(20)) == list(range(12, 21))
    assert list(FusionSettings().epochs(1)) == [1]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("cache.draw=2", "Did you mean cache.draws"),
        ("probes.heads=2", "Did you mean probe.heads"),
        ("cache.bits=7", "cache.bits=7"),
        ("clip.frames=31", "multiple of 2"),
        ("clip.resolution=4096", "1024"),
        ("cache.draws=1000000", "100"),
        ("train.holdout=nan", "finite"),
        ("fusion.replica_weights.verb=1,-1", "greater than or equal to 0"),
        ("cache.draws", "KEY=VALUE"),
        ("cache.max_tokens=99999999999999999999", "less than or equal to 1000000"),
        ("probe.max_tokens=99999999999999999999", "less than or equal to 1000000"),
        ("fusion.epoch_weights.noun=1e308,1e308", "less than or equal to"),
        ("clip.gap=0", "clip.gap=0"),
        ("train.learning_rate=1e-3,1e-4", "^Bad settings: (?!Value error).*one for each replica"),
    ],
)
def test_bad_settings_are_named(assignment, message):
    with pytest.raises(TapJepaError, match=message):
        Recipe().with_sets([assignment])


def test_a_bin_of_the_wait_is_never_longer_than_an_alert_lasts():
    quick = Recipe().with_sets(["clip.gap=0.2"])
    assert quick.with_sets(["continuous.enabled=true", "continuous.horizon=2"]).horizon_ns == 2e9
    with pytest.raises(TapJepaError, match="horizon to 2 or less"):
        quick.with_sets(["continuous.enabled=true"])


def test_a_recipe_file_saved_by_windows_reads_the_same(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes(b"\xef\xbb\xbf[cache]\r\ndraws = 2\r\n[fusion]\r\nbalance = 'off'\r\n")
    assert load_recipe(str(path)) == Recipe().with_sets(["cache.draws=2", "fusion.balance=off"])


def test_every_recipe_but_the_papers_has_the_plain_view():
    plain = {name: load_recipe(name).cache.plain for name in SHIPPED}
    assert plain == dict.fromkeys(["compact", "demo", "fast", "full", "light"], True) | {
        "paper": False
    }
    assert load_recipe("full").cache.draws >= 2
    with pytest.raises(TapJepaError, match="training has no view"):
        load_recipe("paper").with_sets(["cache.draws=0"])
