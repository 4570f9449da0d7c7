"""Models that draft tokens for another: their published layouts, and the trained heads' forward passes."""
