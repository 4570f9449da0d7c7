"""What Serve's controller is doing with this application's other deployments."""

import asyncio
import re
from typing import Literal

from ray import serve
from ray.serve.schema import ApplicationStatus, ApplicationStatusOverview, DeploymentStatusOverview

from rayllm.config import ModelConfig

INGRESS = "ingress"


def deployment_name(role: str, model: ModelConfig) -> str:
    return f"{role}:{re.sub(r'[^A-Za-z0-9_.-]+', '--', model.name)}"


async def scaled_to_zero(deployment: str) -> bool:
    """Not so for one that has no replica because each has failed."""
    found = await _overview(deployment)
    return found is not None and found.status == "HEALTHY" and not found.replica_states


async def any_ingress(state: Literal["STARTING", "RUNNING"]) -> bool:
    found = await _overview(INGRESS)
    return found is not None and any(each == state for each in found.replica_states)


async def removed(model: ModelConfig) -> bool:
    """Its replicas may drain for long after, but its supervisor goes at once."""
    return await _overview(deployment_name("supervisor", model)) is None


async def being_deleted() -> bool:
    application = await _application()
    return application is None or application.status == ApplicationStatus.DELETING


async def _application() -> ApplicationStatusOverview | None:
    return (await asyncio.to_thread(serve.status)).applications.get(serve.get_replica_context().app_name)


async def _overview(deployment: str) -> DeploymentStatusOverview | None:
    application = await _application()
    return application.deployments.get(deployment) if application else None
