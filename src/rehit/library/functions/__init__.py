"""`cache.memoize`: the results of functions."""
