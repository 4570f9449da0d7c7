"""API keys, the teams that they belong to, and the limits that hold for a team across ingresses."""
