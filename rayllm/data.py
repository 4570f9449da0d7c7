"""Batch inference as a stage of a Ray Data job. It needs `rayllm[data]`."""

from rayllm.serve.batch.stage import infer

__all__ = ["infer"]
