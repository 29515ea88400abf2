"""Which experts stay resident."""
