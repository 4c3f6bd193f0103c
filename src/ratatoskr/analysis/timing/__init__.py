"""Latency figures for turns and for whole recordings."""
