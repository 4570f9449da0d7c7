"""The workers' half of speculative decoding: making drafts, accepting them, and undoing those that are rejected."""
