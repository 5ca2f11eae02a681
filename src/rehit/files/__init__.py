"""The one reader of files that users bring: `reading.read_rows`, `text.read_text` and `text.read_lines`."""
