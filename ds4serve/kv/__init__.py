"""Pages, slots and the prefix index."""
