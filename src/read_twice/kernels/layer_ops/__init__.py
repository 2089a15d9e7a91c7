"""Projections, norms and short convolutions: plain torch, and fused for the CPU."""
