"""The HTTP server, access checks, admin routes and dashboard."""
