"""The HTTP layer: the Flask app, its request schemas and authentication, and the gunicorn server."""
