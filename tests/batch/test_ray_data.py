import json
import sys

import pytest

from tests.support.server import ROOT, Server, free_port

pytestmark = pytest.mark.slow


def test_the_example_runs_and_a_job_survives_its_actor_and_its_bad_rows(tiny_smol):
    with Server(
        [sys.executable, "tests/batch/job.py", tiny_smol["model"]], free_port(), {"PYTHONPATH": str(ROOT)}
    ) as job:
        assert job.process.wait(400) == 0
        log = job.log()
    assert all(f"\n{topic}: " in log for topic in ("tides", "volcanoes", "glaciers", "comets"))
    killed, rows = json.loads(log.partition("\nROWS ")[2].splitlines()[0])
    rows.sort(key=lambda row: row["id"])
    assert (killed, [row["id"] for row in rows]) == (1, list(range(400)))
    errors = {row["id"]: row["error"] for row in rows if row["error"]}
    assert list(errors) == [3, 4, 5, 7]
    for error, words in zip(errors.values(), ("context", "needs a `prompt`", "context", "temperature"), strict=True):
        assert words in error
    assert [row["num_generated_tokens"] for row in rows[2:9]] == [24, None, None, None, 2, None, 24]
    assert all(row["generated_text"] == rows[50 + row["id"] % 50]["generated_text"] for row in rows[8:])
