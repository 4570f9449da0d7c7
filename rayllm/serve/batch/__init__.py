"""Batch jobs: the routes of the server, over an engine in the job's own process."""
