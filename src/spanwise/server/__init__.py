"""The OpenAI-compatible server: a module for each group of routes."""
