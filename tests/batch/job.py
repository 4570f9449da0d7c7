"""A Ray Data job for test_ray_data.py: it runs the example, and then one whose actor is killed. It prints its rows."""

import json
import runpy
import sys
from contextlib import suppress

import psutil
import ray

from rayllm.data import infer

ray.init(num_cpus=4, include_dashboard=False)
runpy.run_path("examples/ray_data.py")

rows = [{"id": number, "prompt": f"Story {number % 50}", "sampling_params": None} for number in range(400)]
rows[3]["prompt"], rows[4]["prompt"], rows[5]["prompt"] = "\0" * 3000, None, "long " * 300
rows[6]["sampling_params"], rows[7]["sampling_params"] = {"max_tokens": 2}, {"temperature": -1.0}
fields = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
stage = infer(ray.data.from_items(rows), sys.argv[1], sampling_params=fields, max_model_len=256, max_num_seqs=8)
found, killed = [], 0
for row in stage.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
    for process in () if found else psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "rayllm.worker" in process.cmdline():
                process.parent().kill()
                killed += 1
    found += row.to_pylist()
print("ROWS", json.dumps([killed, found]))
