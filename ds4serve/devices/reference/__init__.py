"""The NumPy back end: slow, and the definition of every op."""
