"""Reads the files that users bring: `reading.read_rows` for tables, `text.read_text` for plain text."""
