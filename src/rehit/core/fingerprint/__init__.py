"""Hashes of values and functions that are the same in every process, or an error that says why not."""

from rehit.core.fingerprint.functions import FunctionFingerprint, ValueHasher, function_digest, value_digest
from rehit.core.fingerprint.values import Describe, UnstableValueError

__all__ = [
    "Describe",
    "FunctionFingerprint",
    "UnstableValueError",
    "ValueHasher",
    "function_digest",
    "value_digest",
]
