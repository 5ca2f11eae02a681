"""The judges that decide whether a semantic hit is right."""
