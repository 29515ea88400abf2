"""GGUF files: reading, converting and downloading."""
