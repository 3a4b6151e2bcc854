"""Scoring policies, by the name that users give them."""

from policies.scoring.fgd import Fgd
from policies.scoring.policy import Policy

POLICIES: dict[str, type[Policy]] = {"fgd": Fgd}
DEFAULT_POLICY = "fgd"
