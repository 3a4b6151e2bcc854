"""The memory that `snugfit waste` needs for a month of a large fleet, from a real Prometheus."""

import time
from collections.abc import Iterator

from bench.plane.control_plane import ControlPlane
from bench.plane.prometheus import Series, load, start_prometheus
from bench.speed.command import measured
from extender.parsing.fields import Json

_DAYS, _HOUR, _DAY = 30, 3600, 86_400
_METRICS = {"DCGM_FI_DEV_GPU_UTIL": 70, "DCGM_FI_DEV_FB_USED": 30_000}


async def waste(plane: ControlPlane, gpus: int) -> Json:
    """Samples are an hour apart, so that they load in minutes. A query covers as many intervals, and
    an answer is as large, as if they were closer. Every GPU gets a new pod each day."""
    end = int(time.time()) // _HOUR * _HOUR
    for day in range(_DAYS):
        await load(plane, _day(gpus, day, end - (_DAYS - day) * _DAY))
    url = await start_prometheus(plane)
    report, used = measured(plane, "waste", f"--prometheus={url}", f"--window={_DAYS}d")
    return {"gpus": report["gpus"], "gpu_hours": report["gpu_hours"], **used}


def _day(gpus: int, day: int, start: int) -> Iterator[Series]:
    for metric, value in _METRICS.items():
        for gpu in range(gpus):
            labels = {"UUID": f"GPU-{gpu:032}", "Hostname": f"node-{gpu // 8}", "modelName": "H100"}
            labels |= {"namespace": f"team-{gpu % 40}", "pod": f"app{gpu // 4}-{day}"}
            hours = range(start + _HOUR, start + _DAY + 1, _HOUR)
            yield metric, labels, ((hour, value * (gpu % 2)) for hour in hours)
