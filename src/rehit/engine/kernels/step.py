"""A whole forward pass of a Llama-family model in one compiled call, which holds no GIL."""

from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3
from numba import njit

from rehit.engine.kernels.attention import Bands, Pages, Work, attend, merge
from rehit.engine.kernels.dense import Inputs, Matrix, project, project_gated, quantise
from rehit.engine.kernels.rotary import Rotary, rotate_and_store
from rehit.engine.kernels.target import OPTIONS, Kernel
from rehit.engine.kernels.team import Team, begin, linger

PHASES_PER_LAYER = 11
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
    inner_size: int
    epsilon: float


class Activations(NamedTuple):
    """Each is [token, channel], and has room for the largest batch."""

    hidden: Any  # the embeddings, and then the residual stream
    inputs: Inputs  # of the next projection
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
        attended_size = len(work.queries) * work.group * work.queries.shape[2]
        for layer in range(len(model.windows)):
            quantise(team, x.inputs, x.hidden, tokens.every, size, model.norms[layer, 0], epsilon)
            project(team, x.qkv, x.inputs, count, model.qkv, layer, False)
            rotate_and_store(team, x.qkv, rotary, work, bands, pages, layer)
            attend(team, work, bands, pages, layer, model.windows[layer])
            merge(team, x.attended, work, bands)
            if layer + 1 == len(model.windows) and not len(tokens.scored):
                break  # the rest would serve only logits
            quantise(team, x.inputs, x.attended, tokens.every, attended_size, None, epsilon)
            project(team, x.hidden, x.inputs, count, model.out, layer, True)

            quantise(team, x.inputs, x.hidden, tokens.every, size, model.norms[layer, 1], epsilon)
            project_gated(team, x.gated, x.gate_up, x.inputs, count, model.gate_up, layer)
            quantise(team, x.inputs, x.gated, tokens.every, model.inner_size, None, epsilon)
            project(team, x.hidden, x.inputs, count, model.down, layer, True)
        quantise(team, x.inputs, x.hidden, tokens.scored, size, model.final_norm, epsilon)
        project(team, tokens.logits, x.inputs, len(tokens.scored), model.head, 0, False)
        linger(team)
        return source_digest

    compiled: Kernel = njit(cache=True, nogil=True, **OPTIONS)(step)
    return compiled


# numba's cache key covers only this file and the closure, so a digest of all kernels goes in the closure.
_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
step = _compile(int.from_bytes(blake3(_sources).digest(7)))
