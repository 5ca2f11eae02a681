"""The admin token."""

import logging
import os
import secrets
from pathlib import Path

from rehit.settings.cache import folder_of
from rehit.stores.factory import default_folder
from rehit.stores.identity import private_token

log = logging.getLogger("rehit")

VARIABLE = "REHIT_ADMIN_TOKEN"


def token_file(store: str) -> Path:
    """In the store's folder; for a store without one, in the user's cache folder."""
    return (folder_of(store) or default_folder()) / "admin-token"


def admin_token(store: str) -> str:
    if token := os.environ.get(VARIABLE, "").strip():
        return token
    try:
        if token := private_token(token_file(store)):
            return token
        cause = f"{token_file(store)} is blank"
    except OSError as error:
        cause = str(error)
    log.warning("No admin token can be kept (%s), so the admin routes are closed. Set %s.", cause, VARIABLE)
    return secrets.token_urlsafe(32)
