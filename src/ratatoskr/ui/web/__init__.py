"""Serve the dashboard to a browser."""
