"""Builds the compressor that a call of `compress` asks for."""

import os
from collections.abc import Sequence
from pathlib import Path

from rehit.core.errors import ConfigError
from rehit.kv.compression.base import Quantiser
from rehit.kv.compression.compressor import Compressor
from rehit.kv.compression.decoder import Decoder
from rehit.kv.compression.names import Names, parse_names
from rehit.kv.fitting.calibration import find_predictors
from rehit.kv.fitting.finetuning import load_adapter
from rehit.kv.methods.anchorcoder import AnchoredCompressor
from rehit.kv.methods.aqua import Aqua
from rehit.kv.methods.integer import Integer
from rehit.kv.methods.registry import make_selection


def assemble(
    decoder: Decoder,
    method: str | Sequence[str],
    keep: float | None = None,
    predictors: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Compressor:
    names = parse_names(method)
    selection = make_selection(names, keep)
    if predictors is not None and names.quantiser != "aqua":
        raise ConfigError("predictors= is for the method aqua")
    if adapter is not None:
        if names != Names("anchor") or keep is not None:
            raise ConfigError(
                "adapter= is for the method anchor, alone and with no keep: its training set the size"
            )
        return AnchoredCompressor(decoder, load_adapter(Path(adapter), decoder))
    if selection is not None and selection.keep < 1 and selection.scorer.needs_text:
        decoder.encode("")  # Without a tokenizer, fail now and not in the middle of a forward pass.

    quantiser: Quantiser | None = None
    if names.quantiser == "aqua":
        if decoder.head_size % 4:
            raise ConfigError(f"aqua needs a head size that 4 divides, not {decoder.head_size}: use int4")
        found = find_predictors(decoder, None if predictors is None else Path(predictors))
        quantiser = Aqua(found, decoder.head_size, decoder.rotate)
    elif names.quantiser is not None:
        quantiser = Integer(bits=int(names.quantiser.removeprefix("int")))
    return Compressor(decoder, selection, quantiser)
