"""Carry out a plan on any `nn.Module`: placement, transfers and guards."""
