"""Brings a request that is valid in the API into a form that a chat template takes."""
