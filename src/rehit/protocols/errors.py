"""What the providers' error bodies have in common."""

from rehit.protocols.json_text import dumps

ERROR_KINDS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def default_error(status: int, message: str) -> bytes:
    """OpenAI's shape, which most clients read. It also answers requests that belong to no API."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return dumps(
        {"error": {"message": message, "type": kind, "param": None, "code": ERROR_KINDS.get(status)}}
    )
