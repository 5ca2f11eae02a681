"""The ASGI app: proxy, routing, admin routes and dashboard."""
