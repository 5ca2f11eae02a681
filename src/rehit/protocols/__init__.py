"""One module for each wire API. No I/O."""
