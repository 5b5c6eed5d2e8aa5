"""From a row of logits to a token, or to logprobs.

Each kernel first finds the *peak* of every block of a row: its largest logit. Whatever follows
reads only the blocks whose peaks show that they could matter, and nothing is sorted or written.
"""

import math

import numba
import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from worker.model.cpu.kernels.caching import kernel
from worker.model.cpu.kernels.simd import REORDER, Array, exp, load, maximum

_BLOCK = 128
_LN2 = math.log(2)
_LOWEST = np.float32(-math.inf)
_MOST_NOISE = 22.9
"""The most Gumbel noise that 32 random bits can give."""
_ROUNDING = 1e-3
"""Widens a bound by more than float32 could round it."""


@kernel(error_model="numpy")
def _find_peaks(logits: Array) -> tuple[Array, np.float32]:
    """Each block's, and the largest of them."""
    peaks = np.empty(-(-len(logits) // _BLOCK), np.float32)
    top = _LOWEST
    for block in range(len(peaks)):
        peak = _LOWEST
        for token in range(block * _BLOCK, min((block + 1) * _BLOCK, len(logits))):
            peak = maximum(peak, load(logits, token))
        peaks[block], top = peak, maximum(top, peak)
    return peaks, top


@kernel()
def _keep_largest(values: Array, indices: Array, count: int) -> Array:
    """The `count` of `indices` whose values are largest, as a heap that has the least first."""
    heap = np.empty(min(count, len(indices)), np.int64)
    for seen in range(len(indices)):
        index = indices[seen]
        # The heap fills from its end, so whatever lies under a new entry is in order already.
        at = max(len(heap) - 1 - seen, 0)
        if seen >= len(heap) and not values[index] > values[heap[0]]:
            continue
        while 2 * at + 1 < len(heap):
            child = 2 * at + 1
            if child + 1 < len(heap) and values[heap[child + 1]] < values[heap[child]]:
                child += 1
            if not values[heap[child]] < values[index]:
                break
            heap[at], at = heap[child], child
        heap[at] = index
    return heap


@kernel()
def _likeliest(logits: Array, peaks: Array, count: int) -> Array:
    """The `count` likeliest tokens, beginning with the least likely of them."""
    blocks = np.empty(len(peaks), np.int64)
    for block in range(len(peaks)):
        blocks[block] = block
    blocks = _keep_largest(peaks, blocks, count)
    least = peaks[blocks[0]] if len(blocks) == count else _LOWEST
    tokens, found = np.empty(len(blocks) * _BLOCK, np.int64), 0
    for block in blocks:
        for token in range(block * _BLOCK, min((block + 1) * _BLOCK, len(logits))):
            if not load(logits, token) < least:
                tokens[found], found = token, found + 1
    likeliest: Array = _keep_largest(logits, tokens[:found], count)
    return likeliest


@kernel(error_model="numpy", fastmath=REORDER)
def _mass(logits: Array, peaks: Array, top: float, temperature: float, least: float) -> float:
    """The sum of exp((logit - top) / temperature) over the logits of `least` or more."""
    total, scale = 0.0, np.float32(1) / temperature
    for block in range(len(peaks)):
        if peaks[block] >= least:
            part = np.float32(0)
            for token in range(block * _BLOCK, min((block + 1) * _BLOCK, len(logits))):
                logit = load(logits, token)
                part += exp((logit - top) * scale) if logit >= least else np.float32(0)
            total += float(part)
    return total


@numba.njit(forceinline=True)
def _mix(bits: np.uint32) -> np.uint32:
    word = np.uint32
    bits = word(word(bits ^ (bits >> word(16))) * word(0x85EBCA6B))
    bits = word(word(bits ^ (bits >> word(13))) * word(0xC2B2AE35))
    return word(bits ^ (bits >> word(16)))


@numba.njit(forceinline=True)
def _random_bits(token: int, first_key: int, second_key: int) -> np.uint32:
    bits: np.uint32 = _mix(np.uint32(_mix(np.uint32(token ^ first_key)) + second_key))
    return bits


@kernel(error_model="numpy")
def _draw(
    logits: Array, peaks: Array, top: float, temperature: float, least: float, key: Array
) -> int:
    """Gumbel-max among the logits of `least` or more, with noise hashed from token and key."""
    first_key, second_key = np.uint32(key[0]), np.uint32(key[1])
    winner, best = 0, -math.inf
    for block in range(len(peaks)):
        peak = (peaks[block] - top) / temperature
        if not (peaks[block] >= least and peak + _MOST_NOISE > best):
            continue
        start, smallest = block * _BLOCK, np.uint32(0xFFFFFFFF)
        for offset in range(_BLOCK):
            smallest = min(smallest, _random_bits(start + offset, first_key, second_key))
        # Noise is below -log(uniform), which the leading zeros bound without a logarithm.
        most_noise = (leading_zeros(smallest) + 1) * _LN2 + _ROUNDING
        if peak + most_noise <= best:
            continue
        needed = max(least, top + (best - most_noise) * temperature)
        for token in range(start, min(start + _BLOCK, len(logits))):
            if load(logits, token) >= needed:
                scaled = (load(logits, token) - top) / temperature
                bits = _random_bits(token, first_key, second_key)
                if scaled + (leading_zeros(bits) + 1) * _LN2 > best:
                    score = scaled - math.log(-math.log1p(-(bits + 0.5) / 2.0**32))
                    if score > best:
                        winner, best = token, score
    return winner


@kernel(error_model="numpy")
def _sample_row(logits: Array, settings: Array, key: Array) -> int:
    temperature, top_k, top_p, min_p = settings[0], settings[1], settings[2], settings[3]
    peaks, top = _find_peaks(logits)
    least = _LOWEST
    if temperature == 0 or 0 < top_k < len(logits):
        last = _likeliest(logits, peaks, 1 if temperature == 0 else int(top_k))[0]
        if temperature == 0:
            return int(last)
        least = logits[last]
    # As in transformers, the nucleus is measured after `top_k` and before `min_p`.
    nucleus = top_p * _mass(logits, peaks, top, temperature, least) if top_p < 1 else math.inf
    least = max(least, np.float32(top + temperature * math.log(min_p))) if min_p else least
    while True:
        winner = _draw(logits, peaks, top, temperature, least, key)
        if top_p >= 1 or not least <= logits[winner] < top:
            return int(winner)
        # A winner outside the nucleus rules out itself and everything less likely.
        least = np.nextafter(logits[winner], top)
        if _mass(logits, peaks, top, temperature, least) < nucleus:
            return int(winner)


@kernel(parallel=True)
def sample_tokens(out: Array, logits: Array, settings: Array, keys: Array) -> None:
    """One token a row. A temperature of 0 gives the first of the likeliest.

    out: [rows]; logits: [rows, vocabulary] in float32; keys: [rows, 2] of 32 bits each;
    settings: [rows, 4] in float32, which are temperature, top_k, top_p and min_p
    """
    for row in numba.prange(len(logits)):
        out[row] = _sample_row(logits[row], settings[row], keys[row])


@kernel()
def _score_row(likeliest: Array, logits: Array) -> tuple[float, float]:
    peaks, top = _find_peaks(logits)
    if len(likeliest):
        tokens = _likeliest(logits, peaks, len(likeliest))
        for rank in range(len(likeliest)):
            likeliest[rank] = tokens[rank]
    return top, math.log(_mass(logits, peaks, top, np.float32(1), _LOWEST))


@kernel(parallel=True)
def score_rows(offsets: Array, likeliest: Array, logits: Array) -> None:
    """What log-softmax subtracts from each row, and the row's likeliest tokens in any order.

    offsets: [rows, 2], to be subtracted one after the other, which keeps small logprobs exact;
    likeliest: [rows, count]; logits: [rows, vocabulary] in float32
    """
    for row in numba.prange(len(logits)):
        offsets[row, 0], offsets[row, 1] = _score_row(likeliest[row], logits[row])


@kernel()
def ban(logits: Array, banned: Array) -> None:
    """logits: [vocabulary] in float32, changed in place; banned: [vocabulary] of bool"""
    for token in range(len(logits)):
        logits[token] = _LOWEST if banned[token] else logits[token]
