"""What the fields of a log mean, whichever tool wrote it."""
