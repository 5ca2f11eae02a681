"""The semantic cache and pinned rows, as the pipeline sees them."""
