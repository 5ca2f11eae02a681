"""KV compression methods, one to a file. `base` says what each kind of method has to do."""
