"""Benchmarks, and synthetic models to run them on."""
