"""The cache's series on the engine's Prometheus endpoint, which gathers them from all worker processes."""

from typing import Any

from oscar_kv import __version__
from oscar_kv.attention import Windows
from oscar_kv.profile import Profile

_SIDES = ("key", "value")


class Metrics:
    def __init__(self, profile: Profile, windows: Windows, labels: dict[str, str]) -> None:
        # Not earlier: on import it looks for the folder that the engine names at start-up.
        from prometheus_client import Counter, Gauge

        def gauge(name: str, text: str, *more: str) -> Any:
            return Gauge(f"oscar_kv:{name}", text, [*labels, *more], multiprocess_mode="mostrecent")

        def counter(name: str, text: str) -> Any:
            return Counter(f"oscar_kv:{name}", text, list(labels)).labels(**labels)

        self._labels = labels
        self._error = gauge("error", "Relative rounding error of recent live tokens.", "layer", "side")
        self._drift = gauge("drift", "The live rounding error over calibration's.", "layer", "side")
        self._samples = counter("drift_samples", "Samples of the rounding error, each of one layer.")
        self.hits = counter("sink_hits", "Prefix hits, each with its exact sink.")
        self.misses = counter("sink_misses", "Requests that could not use the prefix cache: their sink was evicted.")
        names = {"version": __version__, "method": profile.method, "profile": profile.digest}
        gauge("info", "The release of oscar-kv, and the profile's digest.", *names).labels(**labels, **names).set(1)
        gauge("bits_per_element", "Of packed history, scales included.").labels(**labels).set(profile.bits_per_element)
        exact = gauge("window_tokens", "The size of each exact window.", "window")
        exact.labels(**labels, window="sink").set(windows.sink)
        exact.labels(**labels, window="recent").set(windows.recent)

        calibrated = gauge("calibration_error", "Relative rounding error on the calibration text.", "layer", "side")
        self._calibrated: dict[tuple[int, str], float] = {}
        for index in profile.layers:
            for side in _SIDES:
                if (error := profile.statistics.get(f"layers.{index}.{side}.error")) is not None:
                    self._calibrated[index, side] = float(error)
                    calibrated.labels(**labels, layer=index, side=side).set(float(error))

    def report_errors(self, index: int, *errors: float) -> None:
        self._samples.inc()
        for side, error in zip(_SIDES, errors, strict=True):
            self._error.labels(**self._labels, layer=index, side=side).set(error)
            if calibrated := self._calibrated.get((index, side)):
                self._drift.labels(**self._labels, layer=index, side=side).set(error / calibrated)
