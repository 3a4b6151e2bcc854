"""Released methods that snugfit itself no longer calls. `policies.aliases` gives them their names."""

from collections.abc import Iterator
from contextlib import contextmanager

from extender.objects.pod import Pod
from extender.state.ledger import Ledger
from extender.state.reservations import Reservations


def start_learning(ledger: Ledger) -> None:
    ledger.followers.learner.start(ledger.pods.values())


@contextmanager
def kept_from(reservations: Reservations, pod: Pod | None) -> Iterator[None]:
    """Put the reservations on the live cluster for a block. Prefer `Reservations.engine_for`."""
    live, trial = reservations._cluster, reservations.engine_for(pod).cluster
    reserved = {key: tenant for key, tenant in trial.all_tenants() if not live.tenant(key)}
    for key, tenant in reserved.items():
        live.add(key, tenant)
    try:
        yield
    finally:
        for key in reserved:
            live.remove(key)
