// Calls to the server. Paths are relative, so the page works under any route prefix.

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `The server answered ${status}.`);
    this.status = status;
    this.code = error?.code;
  }
}

// No key has other characters, and a header cannot carry them all.
export const setKey = (key) => sessionStorage.setItem("key", key.trim().replace(/[^!-~]/g, "?"));
export const hasKey = () => Boolean(sessionStorage.getItem("key"));

async function call(path, options) {
  const headers = { "content-type": "application/json" };
  if (hasKey()) headers.authorization = `Bearer ${sessionStorage.getItem("key")}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (!response.ok) throw new Refusal(response.status, (await response.json().catch(() => null))?.error);
  return response;
}

export const get = async (path) => (await call(path, { signal: AbortSignal.timeout(5000) })).json();

export async function* stream(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(response.status, event.error);
      yield event;
    }
  }
  throw new Error("The connection closed before the reply was complete.");
}
