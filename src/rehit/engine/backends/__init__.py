"""What runs a model over pages: numba on CPUs, or torch on any device."""
