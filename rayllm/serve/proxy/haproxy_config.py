"""rayllm's changes to the Jinja template from which Serve writes HAProxy's config."""

import json

from rayllm.api.errors import anthropic_error
from rayllm.errors import Reason, RequestError

PROXY_HEADER = "x-rayllm-proxy"  # for the ingress: the node, manager and HAProxy process that have the client
CLIENT_ID_HEADER = "x-rayllm-client-id"  # for the ingress: the start of the client's `x-request-id`, or nothing
RETRY_AFTER_S = 5  # the SDKs try twice more, which then spans an ingress's replacement


def edit_template(template: str, node_id: str, manager_id: str) -> str:
    edits = {
        # While HAProxy splices a request, it misses the hang-up of a client whose body came after its headers.
        "    option splice-request\n": "",
        # Chunks are too small to gain by it, and its pipes need open files that the limit on connections leaves out.
        "    option splice-response\n": "",
        # A connection that has sent nothing is closed without a 408, which a browser would take for its next reply.
        "frontend http_frontend\n": (
            "frontend http_frontend\n"
            "    option http-ignore-probes\n"
            "    http-request set-var(txn.reloaded) stopping\n"
            "    acl reloaded var(txn.reloaded) -m bool\n"
            "    http-request set-log-level silent if reloaded\n"  # Serve's metrics count log lines
            f'    http-request set-header {PROXY_HEADER} "{node_id} {manager_id} %pid"\n'
            # Serve would log the client's id unchecked, fail on one that is not UTF-8, and make one up if none came.
            f'    http-request set-header {CLIENT_ID_HEADER} "%[req.fhdr(x-request-id),bytes(0,256)]"\n'
            "    http-request del-header x-request-id unless reloaded\n"
            # Serve's fallback proxy answers in plain text when it does not know the application, or loses its ingress.
            "    http-response deny deny_status 503 if { status 404 500 503 } { srv_name -m beg SERVE_PROXY }"
            " { res.hdr(content-type) -m beg text/plain }\n"
        ),
        # A reloaded process keeps its idle connections, and a list of ingresses that may be closing theirs. It passes
        # each further request to the process that now listens.
        "    # Static routing": "    use_backend current_haproxy if reloaded\n    # Static routing",
        "    default_backend default_backend\n": (
            "    default_backend default_backend\n"
            "backend current_haproxy\n"
            "    option http-server-close\n"
            "    server current {{ config.frontend_host }}:{{ config.frontend_port }}\n"
        ),
        # Until HAProxy knows of an application, no path can be said not to exist.
        "backend default_backend\n    http-request": (
            "backend default_backend\n"
            "{% if not backends %}    http-request deny deny_status 503 if TRUE\n{% endif %}"
            "    http-request"
        ),
    }
    for old, new in edits.items():
        if template.count(old) != 1:
            raise RuntimeError(f"Serve's HAProxy config has no single {old!r}. Install the Ray that rayllm requires.")
        template = template.replace(old, new)
    return template


def unavailable_reply() -> bytes:
    """For a request that no ingress answered. Anthropic's form of an error contains OpenAI's."""
    problem = "The server is starting, stopping or replacing its ingress. Try again."
    body = json.dumps(anthropic_error(RequestError(problem, Reason.ENGINE_UNAVAILABLE, code="ingress_unavailable")))
    return (
        "HTTP/1.1 503 Service Unavailable\r\n"
        "content-type: application/json\r\n"
        f"content-length: {len(body)}\r\n"
        f"retry-after: {RETRY_AFTER_S}\r\n"
        f"\r\n{body}"
    ).encode()
