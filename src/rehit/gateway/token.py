"""The admin token."""

import logging
import os
import secrets
from pathlib import Path

from rehit.stores.identity import private_token
from rehit.stores.opening import default_folder

log = logging.getLogger("rehit")

VARIABLE = "REHIT_ADMIN_TOKEN"


def token_file(store: str) -> Path:
    """In the store's folder; for a store without one, in the user's cache folder."""
    has_folder = store not in ("", "memory") and "://" not in store
    return (Path(store).expanduser() if has_folder else default_folder()) / "admin-token"


def admin_token(store: str) -> str:
    if token := os.environ.get(VARIABLE, "").strip():
        return token
    try:
        return private_token(token_file(store))
    except OSError as error:
        log.warning(
            "No admin token can be kept (%s), so the admin routes are closed. Set %s.", error, VARIABLE
        )
        return secrets.token_urlsafe(32)
