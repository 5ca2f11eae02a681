"""The response cache: a request goes in, and a stored or fresh reply comes out."""
