"""Tuned inner loops, each beside a plain reference."""
