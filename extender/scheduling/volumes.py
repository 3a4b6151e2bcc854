"""Keeps a hold on the node where the pod's volume is being provisioned.

kube-scheduler may overrule snugfit's winner, and tells an extender its choice only at bind. With a
volume to provision that is minutes later, and by then the pod can go nowhere else.
"""

import asyncio
from contextlib import suppress
from urllib.parse import quote

from extender.kube.api import Api, ApiError
from extender.parsing.fields import mapping, text
from extender.state.ledger import Hold, Ledger, Stage

SELECTED_NODE = "volume.kubernetes.io/selected-node"
_PAUSE_SECONDS = 0.5
_LOOKS = 4
"""The scheduler marks the claims as soon as it has chosen."""


async def follow_volumes(api: Api, ledger: Ledger) -> None:
    looks: dict[str, tuple[Hold, int]] = {}
    while True:
        await asyncio.sleep(_PAUSE_SECONDS)
        for hold, count in looks.values():
            if (
                count < _LOOKS
                and ledger.holds.get(hold.pod.uid) is hold
                and hold.stage is Stage.HELD
            ):
                with suppress(ApiError):
                    node = await _selected_node(api, hold)
                    looks[hold.pod.uid] = hold, _LOOKS if node else count + 1
                    if node and node != hold.placement.node:
                        ledger.redirect(hold, node)
        looks = {
            uid: looks[uid] if uid in looks and looks[uid][0] is hold else (hold, 0)
            for uid, hold in ledger.holds.items()
            if hold.pod.volume_claims
        }


async def _selected_node(api: Api, hold: Hold) -> str:
    folder = f"/api/v1/namespaces/{quote(hold.pod.namespace, safe='')}/persistentvolumeclaims"
    for name in hold.pod.volume_claims:
        claim = await api.get(f"{folder}/{quote(name, safe='')}") or {}
        node = text(mapping(mapping(claim, "metadata"), "annotations"), SELECTED_NODE)
        if node and not mapping(claim, "spec").get("volumeName"):
            return node
    return ""
