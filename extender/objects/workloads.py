"""The pod that a manifest would create."""

from extender.parsing.fields import Json, mapping, text


def pod_of(raw: Json) -> Json | None:
    """A Pod itself, or the template of a Deployment, Job, CronJob or any kind shaped like them."""
    if text(raw, "kind") == "Pod":
        return raw
    spec = mapping(raw, "spec")
    template = mapping(mapping(mapping(spec, "jobTemplate"), "spec") or spec, "template")
    if "containers" not in mapping(template, "spec"):
        return None
    identity = {key: mapping(raw, "metadata").get(key) for key in ("name", "namespace")}
    return {"metadata": mapping(template, "metadata") | identity, "spec": template["spec"]}
