"""Where to listen."""

import ipaddress
from functools import lru_cache
from typing import NamedTuple


class Address(NamedTuple):
    host: str
    """Empty for every address, of both IPv4 and IPv6."""
    port: int

    @classmethod
    def parse(cls, value: str) -> "Address":
        host, colon, port = value.rpartition(":")
        if not colon or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ValueError(f"expected HOST:PORT, such as 127.0.0.1:8888, not {value!r}")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
