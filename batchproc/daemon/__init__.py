"""The standalone router: receivers, admin endpoints and lifecycle."""
