"""A driver for test_service.py, which calls the model by handle. It prints what it saw."""

import asyncio
import json
import sys
from contextlib import aclosing

import ray

from rayllm import RequestError
from rayllm.serve import ModelHandle

FIELDS = {"max_tokens": 48, "ignore_eos": True}


async def refusal(call):
    try:
        await call
    except RequestError as error:
        return error.reason, error.code, error.param


async def main():
    model = ModelHandle("smol", api_key="sk-quiet")

    async def stream(seed):
        parts = []
        async for part in model.stream_complete("Once upon a time", seed=seed, **FIELDS):
            parts.append(part)
            if len(parts) == 2:
                print("STREAMING", flush=True)
        return "".join(part.text for part in parts), parts[-1].completion_tokens

    streamed = await asyncio.gather(*map(stream, range(64)))
    whole = await model.chat([{"role": "user", "content": "Hi"}], seed=0, **FIELDS)
    async with aclosing(model.stream_complete("Left", max_tokens=240, ignore_eos=True)) as parts:
        left = await anext(parts)
    refusals = [await refusal(call) for call in (model.complete("a", top_p=7), ModelHandle("smol").complete("a"))]
    print("SAW", json.dumps([streamed, whole.id, whole.text, left.id, refusals]))
    await asyncio.sleep(2)


ray.init(sys.argv[1], log_to_driver=False)
asyncio.run(main())
