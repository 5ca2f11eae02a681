"""What Cohere's APIs share."""

from rehit.protocols.base import Api
from rehit.protocols.json_text import dumps


class CohereApi(Api):
    """The base of Cohere's APIs."""

    version_prefix = prefix_pattern = ""

    def model_list_path(self, path: str) -> str:
        return f"{path.rpartition('/v')[0]}/v1/models"

    def error_body(self, status: int, message: str) -> bytes:
        return dumps({"message": message})
