"""Examines the machine. Whatever touches a GPU runs in a child process, with a time limit."""
