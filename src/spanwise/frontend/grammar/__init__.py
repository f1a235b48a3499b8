"""Constrained decoding: llguidance says at each step which tokens keep an answer in its required form."""
