"""Listeners, TLS, upstream connections and the loopback guard."""
