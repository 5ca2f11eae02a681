"""Where entries live: every store behind one protocol."""
