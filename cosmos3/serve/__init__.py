"""The HTTP server. `app.py` lists its routes, and `service.py` holds what they share."""
