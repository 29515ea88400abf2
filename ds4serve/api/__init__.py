"""HTTP dialects over one internal request and one stream of events."""
