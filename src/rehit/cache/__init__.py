"""The look-up pipeline and the library, written once for the gateway and for programs."""
