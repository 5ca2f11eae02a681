"""An HTTP/1.1 client on httptools that relays bytes: it keeps no cookies and follows no redirects."""
