"""APIs that are cached input by input."""
