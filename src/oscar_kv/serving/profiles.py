"""Which profile a server uses. The launcher or the first rank makes it, and then each worker reads it for itself."""

from collections.abc import Callable, Mapping
from typing import Any

from oscar_kv import resolve
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.calibration import rotation_check
from oscar_kv.calibration.baselines import baseline_profile
from oscar_kv.calibration.observed import ObservedModel
from oscar_kv.calibration.run import calibrate_served
from oscar_kv.errors import OscarError
from oscar_kv.files import require_writable, write_atomically
from oscar_kv.models import load_tokenizer
from oscar_kv.profile import ModelIdentity, Profile
from oscar_kv.serving.settings import PROFILE, Settings
from oscar_kv.serving.weights import Attention

TokenizerLoader = Callable[[str, str | None], Any]  # from a name and a revision, for a calibration inside the server


def request_of(model: str, settings: Settings, revision: str | None = None) -> resolve.ProfileRequest:
    """Take the settings that are also fields of a `ProfileRequest`."""
    fields = resolve.ProfileRequest.__annotations__
    taken = {name: value for name, value in vars(settings).items() if name in fields}
    return resolve.ProfileRequest(model, revision=revision, **taken)


def prepare_profile(
    model: str,
    config: Any,
    settings: Settings,
    *,
    revision: str | None,
    download_dir: str | None,
    on_cpu: bool,
    inside: bool = False,
    tokenizer: TokenizerLoader = load_tokenizer,
) -> Profile:
    """In the launcher: find the profile, or calibrate it in a child process.

    `inside` says that the workers can calibrate. A baseline of the same shapes is then returned in the profile's place.
    """
    request = request_of(model, settings, revision)
    if (profile := request.find(served=config, renew=True)) is not None:
        return profile
    entry = request.cache_entry()
    if inside and not entry.identity.differences(ModelIdentity.from_config(config)):  # the cache is the checkpoint's
        tokenizer(model, revision)  # refuse a model without one before its weights load
        require_writable(entry.path, inputs=[], fix="Set OSCAR_KV_CACHE to a writable folder")
        return baseline_profile("naive", config, group_size=request.calibration.group_size)
    fix = f"A profile made elsewhere can be named in {PROFILE}."
    resolve.calibrate_apart(**vars(request), download_dir=download_dir, on_cpu=on_cpu, fix=fix)
    return require_profile(request, config)


def make_profile(request: resolve.ProfileRequest, served: ObservedModel, tokenizer: TokenizerLoader) -> None:
    """In the first rank: calibrate the loaded model into the cache, unless the profile there will do."""
    if request.find(served=served.config, renew=True) is None:
        own, entry = (request.model, request.revision), request.cache_entry()
        entry.fill(request.calibration, lambda settings: calibrate_served(served, tokenizer(*own), settings))


def hand_round(request: resolve.ProfileRequest, rank: int, gather: Callable[[Any], list[Any]]) -> None:
    """Copy the first rank's cached profile to the ranks on other machines that have none, or an outdated one."""
    if not request.is_cached:
        return
    entry = request.cache_entry()
    if any(gather(lacking := entry.read(renew=True) is None)):
        content = gather(None if rank else entry.path.read_bytes())[0]
        if lacking:
            resolve.keep_if_custom(entry.path)
            write_atomically(entry.path, content, shared=True)
    if len(set(gather((held := entry.read()) is not None and resolve.is_outdated(held)))) > 1:
        raise OscarError(
            "Only some machines could renew their cached profile. "
            f"Make OSCAR_KV_CACHE writable on all of them, or name one profile in {PROFILE}."
        )


def require_profile(request: resolve.ProfileRequest, config: Any) -> Profile:
    """In a worker: the profile that the launcher or the first rank has seen to."""
    if (profile := request.find(served=config)) is None:
        raise OscarError("The model's cached profile has gone since it was made. Start again.")
    return profile


def require_own_rotations(
    profile: Profile,
    spec: CacheSpec,
    identity: ModelIdentity,
    layers: Mapping[int, Attention],
    gather: Callable[[Any], list[Any]],
) -> None:
    """Refuse another model's rotations. Every rank calls this, before values are folded into the weights."""
    # The first rank has no fingerprint while the weights are dummies.
    if rotation_check.needs_check(profile) and any(gather(identity.fingerprint is not None)):
        packed = ((index, layer.value_weight) for index, layer in layers.items() if index in profile.layers)
        weights = {index: weight for index, weight in packed if weight is not None}
        rotation_check.require_matching_weights(profile, identity.name, spec.codecs, weights, gather)
