"""The driver's half of speculative decoding: how long each draft is, and what follows from its acceptance."""
