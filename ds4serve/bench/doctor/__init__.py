"""What `ds4serve doctor` finds out about a machine."""
