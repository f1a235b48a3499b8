"""The entry point of Spanwise's child processes."""
