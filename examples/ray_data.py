"""Many chats as a Ray Data job: python examples/ray_data.py [MODEL]"""

import sys

import ray

from rayllm.data import infer

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
topics = ["tides", "volcanoes", "glaciers", "comets"]
rows = [{"topic": each, "messages": [{"role": "user", "content": f"Explain {each} in a sentence."}]} for each in topics]

answers = infer(ray.data.from_items(rows), model, sampling_params={"max_tokens": 32}, max_model_len=256, concurrency=1)
for row in answers.iter_rows():
    print(f"{row['topic']}: {row['error'] or row['generated_text']!r}")
