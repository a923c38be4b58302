import made_up
import numpy as np
import pytest

from collab.costs import Link, cost


def test_each_curve_gives_back_its_link_by_its_own_formula():
    fit = made_up.bandwidth(["fp32", "tree", "recursive-doubling", "1bit"], n=6).fit()
    formulas = ["ring (assumed)", "tree", "recursive-doubling", "two-stage plus codec"]
    assert fit["formula"].tolist() == formulas
    np.testing.assert_allclose(fit["latency_us"], 50, rtol=1e-4)
    np.testing.assert_allclose(fit["bandwidth_gb_s"], 0.125, rtol=1e-4)


@pytest.mark.parametrize("spiked", [(0, 5), (1, 10), (0, 10), (3, 4, 9)])
def test_spikes_and_noise_hardly_move_the_fit(spiked):
    result = made_up.bandwidth()
    result.table["seconds"] *= np.random.default_rng(0).lognormal(0, 0.03, len(result.table))
    result.table.loc[list(spiked), "seconds"] *= 20
    fit = result.fit().iloc[0]
    assert fit["latency_us"] == pytest.approx(50, rel=0.08)
    assert fit["bandwidth_gb_s"] == pytest.approx(0.125, rel=0.08)


def test_a_learners_algorithm_is_fitted_by_what_it_sent():
    result = made_up.bandwidth(["tree"])
    result.table = result.table.assign(method="mine", rounds=4)
    fit = result.fit().iloc[0]
    assert (fit["formula"], round(fit["latency_us"])) == ("counted rounds and bytes", 50)
    longer = result.table.assign(path_bytes=result.table["wire_bytes"], wire_bytes=1)
    assert type(result)(longer, result.meta).fit().iloc[0].equals(fit)
    with pytest.raises(ValueError, match=r"mine.*no formula"):
        result.predict(64)
    with pytest.warns(UserWarning, match="left out.*mine"):
        assert set((result + made_up.bandwidth()).predict(64).table["method"]) == {"fp32"}


@pytest.mark.parametrize(
    ("options", "unknown", "note"),
    [
        ({"sizes": (4, 8, 16)}, "bandwidth_gb_s", "larger sizes"),
        ({"sizes": (2**24, 2**25, 2**26)}, "latency_us", "smaller sizes"),
        ({"sizes": (4, 2**26)}, "latency_us", "three sizes"),
        ({"n": 1}, "bandwidth_gb_s", "one rank"),
    ],
)
def test_what_the_sizes_cannot_show_is_not_made_up(options, unknown, note):
    result = made_up.bandwidth(**options)
    fit = result.fit().iloc[0]
    assert np.isnan(fit[unknown]) and note in fit["note"]
    with pytest.raises(ValueError, match=note):
        result.predict(8)


def test_predictions_follow_the_formula_and_say_they_are_a_model():
    link = Link.parse("ethernet-10g")
    measured = made_up.bandwidth(["fp32", "tree", "1bit"], link=link)
    predicted = measured.predict([1000, 100_000], "1 MiB")
    assert predicted.meta["model"] and "model" not in measured.meta
    largest = predicted.where(world_size=100_000).table.set_index("method")["seconds"]
    assert largest["tree"] == pytest.approx(cost("allreduce", "tree", 2**20, 10**5).seconds(link))
    truth = made_up.bandwidth(["fp32", "tree", "1bit"], n=1000, sizes=[2**20], link=link).table
    for column in ("seconds", "busbw_gb_s"):
        np.testing.assert_allclose(
            predicted.where(world_size=1000).table[column], truth[column], 1e-4
        )
    for bad in (100_001, 1, 2.5, []):
        with pytest.raises(ValueError, match="2 to 100,000"):
            measured.predict(bad)
