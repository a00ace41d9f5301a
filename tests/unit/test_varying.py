import pytest

from bundle_trainer.errors import InputError
from bundle_trainer.runs.record import Best
from bundle_trainer.runs.sweep import Trial
from bundle_trainer.settings import Settings
from bundle_trainer.settings.varying import Range, as_typed, grid, read_vary, varied_settings
from bundle_trainer.training.sweep_trials import next_values


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("lr=1e-3, 3e-3", {"lr": ("1e-3", "3e-3")}),
        ("--batch-size=2,4", {"batch_size": ("2", "4")}),
        ("net#channels=[4,8],[8,16]", {"net#channels": ("[4,8]", "[8,16]")}),
        ("lr=1e-4..1e-2", {"lr": Range(1e-4, 1e-2)}),
        ("epochs=1..10", {"epochs": Range(1, 10)}),
        ("shift=-0.5:0.5", {"shift": Range(-0.5, 0.5)}),
        (
            {"time_limit": [60, "2m"], "size": [[4, 4], [8, 8]]},
            {"time_limit": ("60s", "2m"), "size": ("[4,4]", "[8,8]")},
        ),
        ({"seed": range(2)}, {"seed": ("0", "1")}),
        ("amp=true,false", {"amp": ("true", "false")}),
    ],
)
def test_values_are_read_as_typed_and_survive_being_stored(given, expected):
    assert read_vary(given) == expected
    assert read_vary(as_typed(expected)) == expected


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ([], "Say what differs"),
        ("lr", "two or more values"),
        ("lr=1e-3", "two or more values"),
        ("lr=1e-3,", "two or more values"),
        ("lr=1e-3,0.001", "twice"),
        (["lr=1,2", "lr=3,4"], "names lr twice"),
        ("lr=1e-2..1e-4", "lower end first"),
        ("fold=0,1", "one split"),
        ("label-map=1=2,1=3", "not be comparable"),
        ("gpus=0,1", "as a whole"),
        ("lr=1e-4..1e-2", "Add --trials"),
        ([f"id{number}=1,2" for number in range(40)], "the limit is 1,000"),
    ],
)
def test_what_makes_no_grid_is_refused(given, told):
    with pytest.raises(InputError, match=told):
        grid(read_vary(given))


def test_a_trial_gets_options_and_ids_over_those_that_all_share():
    base = Settings.gather(lr=1, ema=0.9, set={"width": "1", "depth": "2"})
    values = {"lr": "0.5", "ema": "none", "freeze": "[a.*,b]", "width": "8", "set:epochs": "3", "amp": "false"}
    found = varied_settings(base, values)
    assert (found.lr, found.ema, found.freeze, found.epochs, found.amp) == (0.5, None, ("a.*", "b"), None, False)
    assert found.set == {"depth": "2", "width": "8", "epochs": "3"}


@pytest.mark.parametrize("lower_is_better", [False, True])
def test_a_search_closes_in_on_the_best_value(lower_is_better):
    varied, trials = read_vary("x=0.0..1.0"), []
    for number in range(30):
        values = next_values(varied, trials, seed=0)
        assert values == next_values(varied, trials, seed=0)
        miss = abs(float(values["x"]) - 0.8)
        best = Best(epoch=1, metric="m", value=miss if lower_is_better else -miss, lower_is_better=lower_is_better)
        trials.append(Trial(number, values, "finished", best=best))
    # At random, three in ten would lie so near.
    assert sum(abs(float(trial.values["x"]) - 0.8) < 0.15 for trial in trials[-15:]) >= 8


def test_a_search_repeats_no_values_and_ends_when_it_has_had_all():
    varied, trials = read_vary(["epochs=1..2", "amp=true,false"]), []
    while values := next_values(varied, trials, seed=0):
        trials.append(Trial(len(trials), values, "failed"))
    assert sorted(tuple(trial.values.values()) for trial in trials) == [(a, b) for a in "12" for b in ("false", "true")]
