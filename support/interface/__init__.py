"""Flags, figures and tables."""
