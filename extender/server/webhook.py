"""The admission webhook that sends a new pod to snugfit by setting its schedulerName.

The MutatingWebhookConfiguration chooses the namespaces. This webhook never refuses a pod: when it
leaves one unchanged that only snugfit can place, the chart's outage policy does.
"""

import base64
import ssl
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import orjson
from aiohttp import web

from extender.errors import Invalid
from extender.kube.api import Api
from extender.parsing.fields import Json, mapping, objects, text
from extender.server.address import Address
from extender.server.guard import guard

_MAX_BODY_BYTES = 8 << 20
"""The API server takes no object above 3 MiB."""


class WebhookPort(NamedTuple):
    """Where the API server calls the webhook, and the certificate that it is shown."""

    address: Address
    tls: ssl.SSLContext
    keep_trusted: Callable[[Api], Awaitable[None]] | None = None
    """It runs for as long as the port is open."""


def webhook_app(scheduler_name: str, not_ready_reason: Callable[[], str]) -> web.Application:
    """Pods are left unchanged for as long as snugfit is not ready."""
    change = [{"op": "add", "path": "/spec/schedulerName", "value": scheduler_name}]
    patch = {"patchType": "JSONPatch", "patch": base64.b64encode(orjson.dumps(change)).decode()}

    async def route(call: web.Request) -> web.Response:
        try:
            review = orjson.loads(await call.read())
            request = mapping(review, "request") if isinstance(review, dict) else {}
            if not (uid := text(request, "uid")):
                raise Invalid("it has no request.uid")
            routed = _is_for_default_scheduler(request) and not not_ready_reason()
        except (Invalid, orjson.JSONDecodeError) as error:
            raise web.HTTPBadRequest(text=f"bad AdmissionReview: {error}\n") from None
        response = {"uid": uid, "allowed": True, **(patch if routed else {})}
        return web.json_response(
            {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        )

    app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[guard])
    app.add_routes([web.post("/route", route)])
    return app


def _is_for_default_scheduler(request: Json) -> bool:
    """Whether this creates a pod whose node the cluster's own scheduler would choose."""
    pod = mapping(request, "object")
    spec, owners = mapping(pod, "spec"), objects(mapping(pod, "metadata"), "ownerReferences")
    return (
        (request.get("operation"), pod.get("kind")) == ("CREATE", "Pod")
        # The API server fills in the default before it calls a webhook.
        and text(spec, "schedulerName") == "default-scheduler"
        and not text(spec, "nodeName")
        and not any(owner.get("kind") == "DaemonSet" for owner in owners)
    )
