"""The parts of a multipart/form-data body."""

from email.message import Message

from python_multipart import MultipartParser

_MAX_PARTS = 1000


def form_parts(body: bytes, boundary: bytes) -> list[tuple[Message, bytearray]]:
    """Each part's headers and data. Raises ValueError.

    Servers disagree about text outside the parts, and about a line that only begins like a boundary. Such a
    form is refused here, since the key could leave out something that the server reads.
    """
    num_parts = body.count(b"\r\n--" + boundary)
    is_enclosed = body.startswith(b"--" + boundary) and body.rstrip().endswith(b"\r\n--%b--" % boundary)
    if not is_enclosed or num_parts > _MAX_PARTS:
        raise ValueError("the form is cut short, has text outside its parts, or has too many")
    parts: list[tuple[Message, bytearray]] = []
    name, value = bytearray(), bytearray()

    def end_header() -> None:
        parts[-1][0][name.decode("latin-1")] = value.decode("latin-1").lstrip(" \t")
        name.clear()
        value.clear()

    MultipartParser(
        boundary,
        {
            "on_part_begin": lambda: parts.append((Message(), bytearray())),
            "on_header_field": lambda data, start, end: name.extend(data[start:end]),
            "on_header_value": lambda data, start, end: value.extend(data[start:end]),
            "on_header_end": end_header,
            "on_part_data": lambda data, start, end: parts[-1][1].extend(memoryview(data)[start:end]),
        },
    ).write(body)
    if len(parts) != num_parts:
        raise ValueError("a line in the form only begins like a boundary")
    return parts
