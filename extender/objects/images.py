"""The images that a pod needs and that a node has. A large one takes minutes to pull."""

import sys

from extender.parsing.fields import Json, number, objects, text, texts

_LARGE_BYTES = 1 << 30
_MOST_IMAGES = 8


def images_of_pod(spec: Json) -> tuple[str, ...]:
    containers = (*objects(spec, "containers"), *objects(spec, "initContainers"))
    return tuple(_full_name(text(container, "image")) for container in containers[:_MOST_IMAGES])


def large_images_of_node(status: Json) -> dict[str, int]:
    """Returns their sizes in GiB, under each of their names."""
    return {
        _full_name(name): size >> 30
        for image in objects(status, "images")
        if (size := number(image, "sizeBytes")) >= _LARGE_BYTES
        for name in texts(image, "names")
    }


def _full_name(image: str) -> str:
    """A runtime reports an image with its registry and its tag, or with its digest and no tag."""
    name, at, digest = image.removeprefix("docker.io/").removeprefix("library/").partition("@")
    has_tag = name.rfind(":") > name.rfind("/")
    if at:
        return sys.intern(f"{name.rpartition(':')[0] if has_tag else name}@{digest}")
    return sys.intern(name if has_tag else f"{name}:latest")
