"""Chooses the proxy for the API server by Go's rules, which differ from Python's."""

import os
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from extender.errors import Invalid


def choose_proxy(server: str, proxy_url: str = "") -> str | None:
    """A kubeconfig's `proxy-url` comes before the environment, and knows no exceptions."""
    setting, proxy = "proxy-url", proxy_url
    if not proxy:
        url = urlsplit(server)
        setting, proxy = _variable(f"{url.scheme}_proxy")
        host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        rules = ["localhost", "127.0.0.0/8", "::1"] if not host.endswith(".localhost") else []
        rules += _variable("no_proxy")[1].lower().split(",")
        if not proxy or any(_exempts(rule.strip(), host, port) for rule in rules):
            return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    # The message leaves out the address, which may hold a password.
    if (scheme := urlsplit(proxy).scheme) not in ("http", "https"):
        raise Invalid(
            f"{setting} names a {scheme} proxy, and snugfit can use only http and https ones; "
            "go through `kubectl proxy`"
        )
    return proxy


def _variable(name: str) -> tuple[str, str]:
    name = name.upper() if os.environ.get(name.upper()) else name
    return name, os.environ.get(name, "")


def _exempts(rule: str, host: str, port: int) -> bool:
    """Says whether one entry of NO_PROXY covers the server. Names are never resolved."""
    if rule == "*":
        return True
    if rule.count(":") == 1 or "]:" in rule:
        rule, _, only = rule.rpartition(":")
        if only not in ("", str(port)):
            return False
    try:
        address = ip_address(host)
    except ValueError:
        domain = rule[1:] if rule.startswith("*.") else rule
        return bool(rule) and (
            host == domain or host.endswith(domain if domain[0] == "." else f".{domain}")
        )
    with suppress(ValueError):
        return address in ip_network(rule.strip("[]"), strict=False)
    return False
