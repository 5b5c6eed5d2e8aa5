"""What a decoder layer does to each token between its matrix products."""

import numba
import numpy as np

from worker.model.cpu.kernels.caching import kernel
from worker.model.cpu.kernels.simd import REORDER, TOKENS_WORTH_THREADS, Array, load, store


@kernel(fastmath=REORDER, error_model="numpy", _nrt=False)
def _inverse_rms(states: Array, start: int, size: int, epsilon: float) -> np.float32:
    squares = np.float32(0)
    for i in range(size):
        squares += load(states, start + i) * load(states, start + i)
    return np.float32(1 / np.sqrt(squares / size + epsilon))


@kernel(_nrt=False)
def _normalise_head(states: Array, start: int, weight: Array, epsilon: float) -> None:
    """In place. Given one array as both source and target, a vectorised loop would not be used."""
    scale = _inverse_rms(states, start, len(weight), epsilon)
    for i in range(len(weight)):
        store(states, start + i, load(states, start + i) * scale * load(weight, i))


@kernel(_nrt=False)
def _normalise_token(out: Array, states: Array, token: int, weight: Array, epsilon: float) -> None:
    start = token * len(weight)
    scale = _inverse_rms(states, start, len(weight), epsilon)
    for i in range(len(weight)):
        store(out, start + i, load(states, start + i) * scale * load(weight, i))


@kernel(parallel=True)
def normalise(out: Array, states: Array, weight: Array, epsilon: float) -> None:
    """RMS norm. out, states: [tokens, hidden]"""
    if len(states) < TOKENS_WORTH_THREADS:
        for token in range(len(states)):
            _normalise_token(out, states, token, weight, epsilon)
        return
    for row in numba.prange(len(states)):
        _normalise_token(out, states, np.int64(row), weight, epsilon)


@kernel(parallel=True)
def add_normalised(stream: Array, update: Array, weight: Array, epsilon: float) -> None:
    """Add the RMS norm of `update` to `stream`. Both are [tokens, hidden]."""
    for token in numba.prange(len(update)):
        start = np.int64(token) * len(weight)
        scale = _inverse_rms(update, start, len(weight), epsilon)
        for i in range(len(weight)):
            normalised = load(update, start + i) * scale * load(weight, i)
            store(stream, start + i, load(stream, start + i) + normalised)


@kernel(parallel=True)
def sum_routes(out: Array, rows: Array, places: Array, weights: Array) -> None:
    """Each token's weighted sum of its experts' `rows`. out: [tokens, hidden] in float32

    places, weights: [tokens, experts a token]; a place beyond the rows adds nothing
    """
    size = out.shape[1]
    for token in numba.prange(len(out)):
        start = np.int64(token) * size
        for i in range(size):
            store(out, start + i, np.float32(0))
        for route in range(places.shape[1]):
            place, weight = places[token, route], weights[token, route]
            for i in range(size if place < len(rows) else 0):
                store(out, start + i, load(out, start + i) + weight * load(rows, place * size + i))


@kernel(fastmath={"contract"}, _nrt=False)
def _rotate_heads(
    out: Array,
    token: int,
    states: Array,
    start: int,
    rotary: tuple[Array, Array],
    norm: tuple[Array, float],
) -> None:
    heads, size = out.shape[1:]
    (cos, sin), half, angle_at = rotary, size // 2, token * size
    for head in range(heads):
        source, target = start + head * size, (token * heads + head) * size
        if len(norm[0]):
            _normalise_head(states, source, norm[0], norm[1])
        for i in range(half):
            x, y = load(states, source + i), load(states, source + half + i)
            store(out, target + i, x * load(cos, angle_at + i) - y * load(sin, angle_at + i))
        for i in range(half, size):
            x, y = load(states, source + i - half), load(states, source + i)
            store(out, target + i, y * load(cos, angle_at + i) + x * load(sin, angle_at + i))


@kernel(_nrt=False)
def _split_token(
    outs: tuple[Array, Array, Array],
    states: Array,
    token: int,
    rotary: tuple[Array, Array],
    head_norms: Array,
    epsilon: float,
) -> None:
    (query, key, value), start = outs, token * states.shape[1]
    queries, keys = query[0].size, key[0].size
    _rotate_heads(query, token, states, start, rotary, (head_norms[0], epsilon))
    _rotate_heads(key, token, states, start + queries, rotary, (head_norms[1], epsilon))
    if len(head_norms) == 3:
        for head in range(start + queries + keys, start + queries + 2 * keys, key.shape[2]):
            _normalise_head(states, head, head_norms[2], epsilon)
    for i in range(keys):
        store(value, token * keys + i, load(states, start + queries + keys + i))


@kernel(parallel=True)
def split_and_rotate(
    query: Array,
    key: Array,
    value: Array,
    states: Array,
    cos: Array,
    sin: Array,
    head_norms: Array,
    epsilon: float,
) -> None:
    """Split QKV `states` [tokens, all heads * size] into [tokens, heads, size], with RoPE on Q, K.

    `states` is overwritten.
    cos, sin: [tokens, size]; head_norms: [2, size] for queries and keys, [3, size] for values too,
    or [2, 0] for none
    """
    if len(states) < TOKENS_WORTH_THREADS:
        for token in range(len(states)):
            _split_token((query, key, value), states, token, (cos, sin), head_norms, epsilon)
        return
    for row in numba.prange(len(states)):
        _split_token((query, key, value), states, np.int64(row), (cos, sin), head_norms, epsilon)
