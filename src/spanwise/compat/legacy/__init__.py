"""Lets code that was written for transformers 4 run on later releases. No file is ever edited."""
