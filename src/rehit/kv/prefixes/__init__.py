"""`rehit.kv.reuse`: exact prefixes of a transformers decoder, kept in the store."""
