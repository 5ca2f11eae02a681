"""Pictures and video frames: a DCT hash (pHash) finds candidates, and thumbnails confirm a match.

The hash alone is blind to colour and to small changes. So two pictures are alike only if no cell of
their 64 × 64 thumbnails differs by more than re-encoding would explain.
"""

from typing import Any

import numpy as np

from rehit.core.extras import needs_extra
from rehit.library.approximate.lookalikes import Sketch, as_array, as_file, code_of
from rehit.library.fingerprint.foreign import may_have_frames

with needs_extra("media", "match='image'"):
    from PIL import Image, ImageSequence

MAX_DISTANCE = 12
MAX_FRAMES = 256

_SIDE = 64
_MIN_SIDE = 16
_PIXELS_A_CELL = 4  # a smaller cell does not average out a codec's noise
_MAX_LIGHT_GAP, _MAX_COLOUR_GAP, _MAX_MEAN_GAP = 8, 10, 1.5  # of 255
_MAX_STRETCH = 1.02
_ORIENTATION = 274
_COSINES = np.cos(np.pi * np.arange(8)[:, None] * (np.arange(_SIDE) + 0.5) / _SIDE) / _SIDE


def sketches(value: Any) -> list[Sketch] | None:
    if isinstance(value, Image.Image):
        return None if may_have_frames(value) else _of_image(value)
    if (file := as_file(value)) is not None:
        with Image.open(file) as image:
            return _of_image(image)
    return _of_array(as_array(value))


def _of_image(image: Any) -> list[Sketch] | None:
    is_deep = image.mode.startswith(("I", "F"))  # 8-bit thumbnails would clip it
    if is_deep or min(image.size) < _MIN_SIDE or getattr(image, "n_frames", 1) > MAX_FRAMES:
        return None
    return [_sketch(frame, image.getexif().get(_ORIENTATION, 1)) for frame in ImageSequence.Iterator(image)]


def _of_array(array: Any) -> list[Sketch] | None:
    if array is None or array.dtype != np.uint8 or not 2 <= array.ndim <= 4:
        return None
    frames = array if array.ndim == 4 else array[None]
    if frames.ndim == 4 and frames.shape[1] in (3, 4):
        frames = frames.transpose(0, 2, 3, 1)
    is_picture = min(frames.shape[1:3]) >= _MIN_SIDE and frames.shape[3:] in ((), (3,), (4,))
    if not is_picture or len(frames) > MAX_FRAMES:
        return None
    return [_sketch(Image.fromarray(frame), 1) for frame in frames]


def _sketch(image: Any, orientation: int) -> Sketch:
    solid = image.convert("RGBA")
    # Colours under transparent pixels still count: many programs drop the alpha channel.
    bands = (*solid.convert("RGB").convert("YCbCr").split(), solid.getchannel("A"))
    sides = (_SIDE, _SIDE // 4, _SIDE // 4, _SIDE // 4)
    thumbnails = [
        band.resize((side, side), Image.Resampling.BILINEAR) for band, side in zip(bands, sides, strict=True)
    ]
    spectrum = _COSINES @ np.asarray(thumbnails[0], np.float64) @ _COSINES.T
    detail = np.array(image.size, "<u4").tobytes() + b"".join(band.tobytes() for band in thumbnails)
    return Sketch(orientation, code_of(spectrum > 0.25), detail)  # not zero, where flat pictures would waver


def are_alike(first: bytes, second: bytes) -> bool:
    (width, height), (other_width, other_height) = (
        np.frombuffer(detail, "<u4", 2).tolist() for detail in (first, second)
    )
    smaller, larger = sorted((width * other_height, other_width * height))
    if larger > smaller * _MAX_STRETCH:
        return False
    ours, theirs = (
        np.frombuffer(detail, np.uint8, offset=8).astype(np.float32) for detail in (first, second)
    )
    gaps, pixels = ours - theirs, min(width, height, other_width, other_height)
    light = _pooled(gaps[: _SIDE**2].reshape(1, _SIDE, _SIDE), pixels // _PIXELS_A_CELL)
    colour = _pooled(gaps[_SIDE**2 :].reshape(3, _SIDE // 4, _SIDE // 4), pixels // (4 * _PIXELS_A_CELL))
    return bool(
        light.max() <= _MAX_LIGHT_GAP and colour.max() <= _MAX_COLOUR_GAP and light.mean() <= _MAX_MEAN_GAP
    )


def _pooled(gaps: Any, max_cells: int) -> Any:
    while (side := gaps.shape[1]) > max(max_cells, 1):
        gaps = gaps.reshape(-1, side // 2, 2, side // 2, 2).mean(axis=(2, 4))
    return np.abs(gaps)
