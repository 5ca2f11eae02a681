"""The page at /rehit/, and the routes that it reads."""
