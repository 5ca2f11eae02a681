"""A whole forward pass of a Llama-family model in one compiled call, which holds no GIL."""

from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3
from numba import njit

from rehit.engine.kernels.attention import Bands, Pages, Work, attend, merge
from rehit.engine.kernels.dense import Matrix, normalise, project, project_gated
from rehit.engine.kernels.rotary import Rotary, rotate_and_store
from rehit.engine.kernels.target import OPTIONS, Kernel
from rehit.engine.kernels.team import Team, begin, linger

PHASES_PER_LAYER = 9
PHASES_AFTER_LAYERS = 2


class Model(NamedTuple):
    norms: Any  # [layer, before attention or before the MLP, channel]
    head_norms: Any  # [layer, queries or keys, channel]; empty in a model that has none
    qkv: Matrix
    out: Matrix
    gate_up: Matrix
    down: Matrix
    final_norm: Any
    head: Matrix
    windows: Any  # [layer]: how many tokens a query sees
    hidden_size: int
    epsilon: float


class Activations(NamedTuple):
    """Each is [token, channel], and has room for the largest batch."""

    hidden: Any  # the embeddings, and then the residual stream
    normed: Any
    qkv: Any
    attended: Any
    gate_up: Any
    gated: Any


class Tokens(NamedTuple):
    every: Any  # 0, 1, 2, …
    cos: Any  # [token, half a head]
    sin: Any
    scored: Any  # the tokens that need logits
    logits: Any  # [scored token, vocabulary]
    queries: Any  # [layer, token, head, channel]: filled unless it is empty


def _compile(source_digest: int) -> Kernel:
    def step(
        team: Team, model: Model, x: Activations, tokens: Tokens, work: Work, bands: Bands, pages: Pages
    ) -> int:
        begin(team)
        count, size, epsilon = len(tokens.every), model.hidden_size, model.epsilon
        rotary = Rotary(tokens.cos, tokens.sin, model.head_norms, epsilon, tokens.queries)
        for layer in range(len(model.windows)):
            normalise(team, x.normed, x.hidden, tokens.every, model.norms[layer, 0], size, epsilon)
            project(team, x.qkv, x.normed, count, model.qkv, layer, False)
            rotate_and_store(team, x.qkv, rotary, work, bands, pages, layer)
            attend(team, work, bands, pages, layer, model.windows[layer])
            merge(team, x.attended, work, bands)
            project(team, x.hidden, x.attended, count, model.out, layer, True)

            normalise(team, x.normed, x.hidden, tokens.every, model.norms[layer, 1], size, epsilon)
            project_gated(team, x.gated, x.gate_up, x.normed, count, model.gate_up, layer)
            project(team, x.hidden, x.gated, count, model.down, layer, True)
        normalise(team, x.normed, x.hidden, tokens.scored, model.final_norm, size, epsilon)
        project(team, tokens.logits, x.normed, len(tokens.scored), model.head, 0, False)
        linger(team)
        return source_digest

    compiled: Kernel = njit(cache=True, nogil=True, **OPTIONS)(step)
    return compiled


# numba's cache key covers only this file and the closure, so a digest of all kernels goes in the closure.
_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
step = _compile(int.from_bytes(blake3(_sources).digest(7)))
