"""An HTTP/1.1 server on httptools. A hit is answered inside the socket's callback, with no task."""
