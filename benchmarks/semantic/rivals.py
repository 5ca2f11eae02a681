"""Other rules on the same stream and vectors. Each is told exactly which answers are equal."""

import json
import random
import subprocess
import tempfile
from pathlib import Path
from statistics import NormalDist

import numpy as np

from benchmarks.peers import peer_environment
from rehit.semantic.learning.risk import logistic

_EPSILONS = np.linspace(0.01, 0.99, 50)
_QUANTILES = np.array([NormalDist().inv_cdf(1 - epsilon) for epsilon in _EPSILONS])


def gptcache(vectors, labels):
    python = peer_environment("gptcache", "gptcache==0.1.44", "faiss-cpu", "sqlalchemy") / "python"
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/stream.npz", vectors=vectors, labels=labels)
        command = [python, "-P", Path(__file__).with_name("gptcache_peer.py"), f"{folder}/stream.npz"]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def threshold(cosines, labels, least):
    """`cosines` are those of all pairs of the stream."""
    stored, outcomes = np.zeros(len(labels), dtype=np.float32), []
    for row, label in enumerate(labels):
        nearest = (cosines[row] * stored).argmax()
        is_hit = stored[nearest] and cosines[row, nearest] >= least
        outcomes.append(labels[nearest] == label if is_hit else None)
        stored[row] = not is_hit
    return outcomes


def vcache(cosines, labels, delta):
    """The rule of vCache (arXiv 2502.03771), written from its description: a threshold learned for each entry."""
    stored, outcomes, chance = np.zeros(len(labels), dtype=np.float32), [], random.Random(0)
    seen, fits = {}, {}
    for row, label in enumerate(labels):
        nearest = int((cosines[row] * stored).argmax())
        cosine, is_right = float(cosines[row, nearest]), labels[nearest] == label
        if nearest in fits and chance.random() >= _chance_of_call(fits[nearest], cosine, delta):
            outcomes.append(is_right)
            continue
        outcomes.append(None)
        if stored[nearest]:
            seen[nearest].append((cosine, is_right))
            if len(seen[nearest]) >= 6:
                fits[nearest] = _fit(np.array(seen[nearest], dtype=float))
        if not stored[nearest] or not is_right:
            stored[row], seen[row] = 1, [(0, False), (1, True)]
    return outcomes


def _fit(observations):
    cosines, is_right = observations.T
    design, weights = np.column_stack([np.ones(len(cosines)), cosines]), np.zeros(2)
    for _ in range(8):
        chances = logistic(design @ weights)
        curvature = (design.T * (chances * (1 - chances))) @ design + 1e-6 * np.eye(2)
        weights -= np.linalg.solve(curvature, design.T @ (chances - is_right))
    bias, slope = weights[0], max(weights[1], 1e-6)
    if cosines[is_right == 0].max() < cosines[is_right == 1].min():
        variance = np.interp(len(cosines), (6, 10, 13), (0.035, 0.019, 0.01))
    else:
        gradient = np.array([-1 / slope, bias / slope**2])
        variance = gradient @ np.linalg.solve(curvature, gradient)
    return slope, np.clip(np.clip(-bias / slope, 0, 1) + _QUANTILES * np.sqrt(variance), 0, 1)


def _chance_of_call(fit, cosine, delta):
    slope, thresholds = fit
    right = ((1 - _EPSILONS) * logistic(slope * (cosine - thresholds))).max()
    return 1 - delta / (1 - right)
