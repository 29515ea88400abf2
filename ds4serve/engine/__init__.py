"""Tokens in, tokens out: one replica's scheduler, steps and memory plan."""
