"""The `rehit` command: one file for each subcommand."""
