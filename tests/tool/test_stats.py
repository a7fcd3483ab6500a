import random

import pytest
import scipy.stats

from trainmend import stats, throughput


def runs(seed, count=6, noise=0.005):
    rng = random.Random(seed)
    return [1000 * rng.lognormvariate(0, noise) for _ in range(count)]


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 5, 10, 29, 200, 999])
def test_the_t_quantile_is_scipys(freedom):
    assert stats.t_quantile(0.95, freedom) == pytest.approx(scipy.stats.t.ppf(0.95, freedom))


@pytest.mark.parametrize(
    ("speed", "noise", "verdict"),
    [
        (1.0, 0.005, "pass"),
        (0.9, 0.005, "fail"),
        (0.98, 0.005, "inconclusive"),
        (1, 0.2, "inconclusive"),
    ],
)
def test_verdicts(speed, noise, verdict):
    patched = [speed * rate for rate in runs(2, noise=noise)]
    assert stats.paired_ratio(runs(1, noise=noise), patched).verdict() == verdict


def test_an_arm_exactly_at_the_target_passes_one_time_in_twenty():
    verdicts = [
        stats.paired_ratio(runs(seed), [0.98 * rate for rate in runs(-seed - 0.5)]).verdict()
        for seed in range(2000)
    ]
    assert verdicts.count("pass") / 2000 == pytest.approx(0.05, abs=0.015)
    assert verdicts.count("fail") / 2000 == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize(("clean_runs", "rate"), [(29, 0.10), (59, 0.05), (299, 0.01)])
def test_the_fewest_clean_runs_for_a_bound(clean_runs, rate):
    assert stats.crash_rate_bound(clean_runs) < rate < stats.crash_rate_bound(clean_runs - 1)


def test_any_two_arms_run_in_abba_order():
    orders = ["".join(throughput.mirrored_order("ABC", turn)) for turn in range(3)]
    assert orders == ["ABCCBA", "BCAACB", "CABBAC"]
