"""Findings, latency figures and differences."""
