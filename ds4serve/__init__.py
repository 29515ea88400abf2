"""A server for mixture-of-experts models that don't fit in fast memory."""

__version__ = "0.1.0"
