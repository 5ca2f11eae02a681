"""The contents of arrays, tensors, pictures and tokenizers.

Their packages are never imported here, because a caller that holds such a value has imported its package
already.
"""

import io
import sys
from typing import Any

from blake3 import blake3


def is_instance(value: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def describe_foreign(value: Any) -> Any:
    """Plain data that stands for the value, or None if it is of no type known here."""
    if is_instance(value, "numpy.ma", "MaskedArray"):
        return value.data, sys.modules["numpy.ma"].getmaskarray(value), value.fill_value
    if is_instance(value, "numpy", "ndarray") or is_instance(value, "numpy", "generic"):
        return _array(value)
    if is_instance(value, "torch", "Tensor"):
        return _tensor(value)
    if is_instance(value, "PIL.Image", "Image"):
        return _picture(value)
    if is_instance(value, "tokenizers", "Tokenizer"):
        return value.to_str()
    if is_instance(value, "pydantic", "SecretStr") or is_instance(value, "pydantic", "SecretBytes"):
        return value.get_secret_value()
    if is_instance(value, "numpy", "ufunc"):
        name = value.__name__
        return name if getattr(sys.modules["numpy"], name, None) is value else None
    named = (("numpy", "dtype"), ("torch", "dtype"), ("torch", "device"), ("pydantic", "AnyUrl"))
    return str(value) if any(is_instance(value, *name) for name in named) else None


def _array(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    if value.dtype.hasobject or value.dtype.kind == "T":  # these hold pointers
        content = value.tolist()
    else:
        flat = numpy.ascontiguousarray(value).reshape(-1)
        content = blake3(flat.view(numpy.uint8) if flat.nbytes else b"").digest()
    attributes = None if isinstance(value, numpy.memmap) else getattr(value, "__dict__", None)
    return str(value.dtype), value.shape, content, attributes


def _tensor(value: Any) -> Any:
    torch = sys.modules["torch"]
    if value.is_meta or value.is_nested:
        return None
    kind = str(value.dtype), str(value.layout), value.device.type, tuple(value.shape)
    if value.layout != torch.strided:
        sparse = value.detach().to_sparse_coo().coalesce()
        return kind, sparse.indices(), sparse.values()
    if value.is_quantized:
        return kind, value.dequantize()
    return kind, blake3(tensor_bytes(value)).digest()


def tensor_bytes(tensor: Any) -> Any:
    """A dense tensor's elements in row order, as a NumPy array of bytes."""
    torch = sys.modules["torch"]
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy() if flat.numel() else b""


def may_have_frames(image: Any) -> bool:
    """Whether the image may be animated. Any GIF counts, because checking one would make it seek."""
    return image.format == "GIF" or bool(getattr(image, "is_animated", False))


def _picture(image: Any) -> Any:
    source = None
    # Hash the file for the other frames, since seeking would undo the caller's changes to this frame.
    file: Any = (
        (getattr(image, "_fp", None) or getattr(image, "fp", None)) if may_have_frames(image) else None
    )
    if issubclass(type(file), io.IOBase) and not file.closed:
        position = file.tell()
        file.seek(0)
        source = blake3(file.read()).digest()
        file.seek(position)
    pixels = blake3(image.tobytes()).digest()
    tags = sorted((tag, str(item)) for tag, item in image.getexif().items())
    colours = image.mode, image.getpalette(), image.info.get("transparency")
    return image.size, colours, pixels, tags, image.tell(), source
