import numpy as np
import pytest

from rehit.semantic.interval import error_interval
from rehit.semantic.learning.risk import Label, RiskModel, logistic


def taught(count, noise=0.0):
    """A model of labels whose true risk falls with their one feature, and that risk."""
    chance, model = np.random.default_rng(0), RiskModel()

    def truth(feature):
        return noise + (1 - noise) * logistic(8 - 16 * feature)

    for number, feature in enumerate(chance.uniform(0.3, 1, count)):
        model.add(str(number), Label([feature], chance.random() < truth(feature), True))
        model.note_look_up([feature])
    return model, truth


@pytest.mark.parametrize("budget", [0.01, 0.05])
def test_what_is_served_fits_the_budget_and_uses_much_of_it(budget):
    model, truth = taught(3000)
    cut_off = model.cut_off(budget)
    served = np.array([feature for feature in np.linspace(0.3, 1, 500) if model.risk([feature]) <= cut_off])
    assert budget / 5 < truth(served).mean() <= budget


def test_a_tighter_budget_needs_more_labels():
    model, _ = taught(100)
    assert model.cut_off(0.001) == 0 < model.cut_off(0.05)
    assert taught(10)[0].cut_off(0.5) == 0


def test_errors_that_no_feature_explains_close_a_budget_below_them():
    model, _ = taught(3000, noise=0.03)
    assert model.cut_off(0.01) == 0 < model.cut_off(0.1)


def test_the_interval_is_clopper_and_pearsons():
    assert error_interval(0, 0) == (0, 1)
    assert error_interval(0, 100) == pytest.approx((0, 1 - 0.025 ** (1 / 100)))
    assert error_interval(5, 100) == pytest.approx((0.01643, 0.11283), abs=1e-5)
    assert error_interval(3, 3) == pytest.approx((0.025 ** (1 / 3), 1))
    assert error_interval(10**5, 10**7) == pytest.approx((0.009938, 0.010062), abs=1e-6)
