"""A deployment of your own that calls a model by handle. examples/composed.yaml serves both."""

from ray import serve
from starlette.responses import JSONResponse, StreamingResponse

from rayllm import RequestError
from rayllm.serve import ModelHandle


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Writer:
    """Asks for a title, and then streams a story that has it."""

    def __init__(self):
        self.model = ModelHandle("smol")

    async def __call__(self, request):
        topic = request.query_params.get("topic", "the sea")
        try:
            title = await self.model.chat([{"role": "user", "content": f"A title about {topic}:"}], max_tokens=12)
        except RequestError as error:
            return JSONResponse({"error": error.message}, 429 if error.retry_after_s else 400)
        return StreamingResponse(self.story(title.text), media_type="text/plain")

    async def story(self, title):
        yield f"# {title}\n\n"
        async for part in self.model.stream_complete(f"{title}\n\nOnce upon a time", max_tokens=48):
            yield part.text


app = Writer.bind()
