"""Sound: a fingerprint of band energies, after Haitsma and Kalker (2002).

The paper's sign bits identify a song through heavy noise, so they would also match a clip with a wrong word.
Here they only find candidates. Two clips match if their spectrograms agree in every tenth of a second.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rehit.core.extras import needs_extra
from rehit.library.approximate.lookalikes import Sketch, as_array, as_file, code_of

with needs_extra("media", "match='audio'"):
    import soundfile

MAX_DISTANCE = 14
MAX_SECONDS = 600

_ASSUMED_RATE = 16_000  # for bare samples
_MIN_SECONDS = 0.25
_WINDOW_SECONDS, _HOP_SECONDS = 0.064, 0.008
_NUM_BANDS = 48
_EDGES = np.geomspace(400, 3900, _NUM_BANDS + 2) - 300  # in hertz, 100 to 3,600
_RANGE_DB, _FRAME_RANGE_DB, _STEPS_A_DB = 50, 20, 4
_MAX_SHIFT, _MAX_EXTRA, _STRETCH = 10, 20, 12  # in hops: a codec's delay, its padding, a tenth of a second
_MAX_GAP_DB = 2.0


def sketches(value: Any) -> list[Sketch] | None:
    kind, rate, samples = "samples", _ASSUMED_RATE, as_array(value)
    if (file := as_file(value)) is not None:
        with soundfile.SoundFile(file) as sound:
            kind, rate = "file", sound.samplerate
            samples = sound.read(int(MAX_SECONDS * rate) + 1, "float32")
    if (
        samples is None
        or samples.ndim not in (1, 2)
        or not (samples.dtype.kind == "f" or samples.dtype == np.int16)
    ):
        return None
    channels = np.atleast_2d(samples if samples.shape[0] <= 2 else samples.T).astype(np.float32)
    is_sound = len(channels) <= 2 and _MIN_SECONDS * rate <= channels.shape[1] <= MAX_SECONDS * rate
    if not is_sound or rate < 2 * _EDGES[-1] or not np.isfinite(channels).all():
        return None
    levels = _levels(channels, rate)
    return None if levels is None else [Sketch(kind, _code(levels), levels.tobytes())]


def _levels(channels: Any, rate: int) -> Any:
    """Loudness by hop and band, from 0 for inaudible to 200 for the clip's loudest."""
    width = round(_WINDOW_SECONDS * rate)
    frequencies = np.fft.rfftfreq(width, 1 / rate)
    filters = np.stack(
        [np.interp(frequencies, _EDGES[band : band + 3], (0, 1, 0)) for band in range(_NUM_BANDS)]
    )
    windows = sliding_window_view(np.pad(channels, ((0, 0), (width, width))), width, axis=1)
    starts = np.arange(0, windows.shape[1], _HOP_SECONDS * rate).astype(int)
    taper, blocks, total = np.hanning(width).astype(np.float32), [], 0.0
    for block in np.array_split(starts, len(starts) // 512 + 1):
        power = (np.abs(np.fft.rfft(windows[:, block] * taper)) ** 2).mean(axis=0)
        blocks.append(power @ filters.T)
        total += power.sum()
    energy = np.concatenate(blocks)
    if not energy.sum() > total / 10:  # silence, or a sound that lies outside the bands
        return None
    decibels = 10 * np.log10(np.maximum(energy / energy.max(), 1e-12))
    return np.round(np.maximum(decibels + _RANGE_DB, 0) * _STEPS_A_DB).astype(np.uint8)


def _code(levels: Any) -> int:
    amplitude = 10 ** (levels / (20 * _STEPS_A_DB))
    by_time = np.array([part.mean() for part in np.array_split(amplitude.mean(axis=1), 16)])
    by_band = amplitude.mean(axis=0)
    return code_of(np.concatenate([by_time > 1.05 * by_time.mean(), by_band > 1.05 * by_band.mean()]))


def are_alike(first: bytes, second: bytes) -> bool:
    ours, theirs = (np.frombuffer(detail, np.uint8).reshape(-1, _NUM_BANDS) for detail in (first, second))
    if abs(len(ours) - len(theirs)) > _MAX_EXTRA:
        return False
    length = max(len(ours), len(theirs)) + 2 * _MAX_SHIFT

    def placed(levels: Any, start: int) -> Any:
        return (
            np.pad(levels, ((start, length - start - len(levels)), (0, 0))).astype(np.float32) / _STEPS_A_DB
        )

    fixed = placed(ours, _MAX_SHIFT)
    start = min(range(2 * _MAX_SHIFT + 1), key=lambda start: np.abs(placed(theirs, start) - fixed).sum())
    return _worst_gap(fixed, placed(theirs, start)) <= _MAX_GAP_DB


def _worst_gap(ours: Any, theirs: Any) -> float:
    """The mean difference in decibels of the loud bands, in the stretch where it is largest."""
    louder = np.maximum(ours, theirs)
    nearby = sliding_window_view(np.pad(louder.max(axis=1), _STRETCH // 2), _STRETCH + 1).max(axis=1)
    weights = np.maximum(louder - np.maximum(nearby - _FRAME_RANGE_DB, 5)[:, None], 0)
    stretch = np.ones(_STRETCH)
    gaps = np.convolve((np.abs(ours - theirs) * weights).sum(axis=1), stretch)
    return float((gaps / (np.convolve(weights.sum(axis=1), stretch) + 100)).max())
