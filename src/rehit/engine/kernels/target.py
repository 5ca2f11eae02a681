"""The CPU that kernels are compiled for, and how they are compiled."""

import platform
from collections.abc import Callable
from typing import Any

from numba import config, njit

from rehit.engine.kernels.numba_adapter import NO_REFERENCE_COUNTS, get_host_cpu_features

_FEATURES = set((get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(","))

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_VNNI = HAS_AVX512 and "+avx512vnni" in _FEATURES  # multiplies and adds integers at once
HAS_HALF = IS_ARM or "+f16c" in _FEATURES  # converts 16-bit floats in hardware
# Non-temporal prefetch runs at full speed only on AMD cores, which the SSE4a flag identifies.
STREAMS_WELL = "+sse4a" in _FEATURES

# Kernels allocate nothing, so threads need not count references to the arrays that they share.
OPTIONS = {**NO_REFERENCE_COUNTS, "error_model": "numpy", "no_cfunc_wrapper": True}

Kernel = Callable[..., Any]


def kernel(function: Kernel) -> Kernel:
    """Compile a function that only other kernels call."""
    compiled: Kernel = njit(no_cpython_wrapper=True, **OPTIONS)(function)
    return compiled


def inlined(function: Kernel) -> Kernel:
    """A kernel that becomes part of its caller, so that its vectors stay in registers."""
    compiled: Kernel = njit(no_cpython_wrapper=True, forceinline=True, **OPTIONS)(function)
    return compiled
