import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from rehit.core.errors import ConfigError, InputError
from rehit.semantic.calibration.training import best_threshold, loss_and_gradient, scores_at, train
from rehit.semantic.embedders.projection import Projection
from rehit.semantic.pairs import EmbeddedPairs
from rehit.semantic.vectors import normalised
from tests.semantic.support import questions, word_vectors


def noisy_pairs(count, chance):
    """Half of the dimensions say what a text means, and the other half are louder noise."""
    same = chance.random(count) < 0.4
    meanings = chance.standard_normal((2, count, 8))
    meanings[1, same] = meanings[0, same]
    return EmbeddedPairs(
        *normalised(np.concatenate([meanings, 1.5 * chance.standard_normal((2, count, 8))], 2)), same
    )


def test_the_gradient_is_that_of_the_loss():
    chance = np.random.default_rng(0)
    pairs, (matrix, direction) = (
        noisy_pairs(20, chance),
        np.eye(16) + 0.2 * chance.standard_normal((2, 16, 16)),
    )
    ahead, behind = (loss_and_gradient(matrix + step * direction, pairs)[0] for step in (1e-5, -1e-5))
    assert (loss_and_gradient(matrix, pairs)[1] * direction).sum() == pytest.approx(
        (ahead - behind) / 2e-5, rel=1e-3
    )


def test_training_and_compression_beat_the_best_untrained_threshold_on_new_pairs():
    chance = np.random.default_rng(0)
    training, test = noisy_pairs(600, chance), noisy_pairs(600, chance)
    trained = Projection(None, train(np.eye(16, dtype=np.float32), training, 4, chance), 0)
    plain, *fitted = (
        scores_at(cosines, test.same, best_threshold(cosines, test.same)).f_half
        for cosines in (
            test.cosines(),
            test.cosines(trained),
            test.cosines(trained.compressed(training.a, 8)),
        )
    )
    assert min(fitted) > plain + 0.15


def test_a_client_sends_only_weights_and_sums():
    from rehit.semantic.federated.client import Client

    asked = questions(60)
    pairs = [(a, b, one == other) for (a, one), (b, other) in pairwise(asked)]
    client = Client(pairs, word_vectors)
    (matrix,), count, fitted = client.fit(client.get_parameters({}), {"epochs": 1})
    *_, evaluated = client.evaluate([matrix], {})
    assert matrix.shape == (96, 96) and 0 < count < len(pairs)
    assert fitted == Client(pairs[::-1][:40], word_vectors).fit([matrix], {"epochs": 1})[2]
    assert list(evaluated) == ["threshold"]


def test_the_example_trains_three_clients_on_flower(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "federated.py"
    run = subprocess.run(
        [sys.executable, example, "--out", tmp_path], capture_output=True, text=True, timeout=400
    )
    assert run.returncode == 0, run.stderr
    shared, *own = (
        Projection.load(tmp_path / f"{name}.projection")
        for name in ("shared", "client-0", "client-1", "client-2")
    )
    assert not np.allclose(shared.matrix, np.eye(384), atol=0.01) and 0.3 < shared.threshold < 1
    assert all(projection.matrix.shape[1] < 384 and projection.space == shared.space for projection in own)


def test_labels_may_be_numbers_but_nothing_else():
    from rehit.semantic.federated.client import Client

    pairs = [(a, b, one == other) for (a, one), (b, other) in pairwise(questions(60))]
    clients = [Client([(a, b, kind(same)) for a, b, same in pairs], word_vectors) for kind in (bool, int)]
    by_flag, by_number = (client.fit(client.get_parameters({}), {"epochs": 1})[0] for client in clients)
    assert np.array_equal(by_flag, by_number)
    with pytest.raises(InputError, match="two texts and True or False"):
        Client([*pairs, ("Hi", "Bye", "no")], word_vectors)


def test_a_server_without_clients_is_refused():
    from rehit.semantic.federated.server import serve

    with pytest.raises(ConfigError, match="clients must be at least 1"):
        serve("127.0.0.1:0", clients=0)
