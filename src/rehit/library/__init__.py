"""`rehit.Cache`: the gateway's pipeline, store and keys inside a program."""
