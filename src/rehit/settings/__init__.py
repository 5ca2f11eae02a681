"""Every setting, and how flags, variables and rehit.toml fill them."""
