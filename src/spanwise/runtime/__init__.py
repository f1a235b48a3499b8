"""Carries out a plan on any `nn.Module`: loading, placement, transfers and guards."""
