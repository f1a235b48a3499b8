"""Speculative decoding: tokens are guessed ahead, and one step of the model verifies them all."""
