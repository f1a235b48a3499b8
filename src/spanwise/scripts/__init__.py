"""Spanwise inside programs that don't know of it."""
