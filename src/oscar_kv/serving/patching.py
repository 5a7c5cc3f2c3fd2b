"""Patches to a server's internals, and the check that the server's signatures are still those that we rely on.

A target is a dotted path below the server's package, such as "managers.scheduler:Scheduler.step". Our hook, override or
stub states what it relies on by its own parameters, under the server's names: positional ones must be in the same
place, and keyword-only ones must exist. Only `self` may be renamed.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from inspect import Parameter
from typing import Any, TypeVar

from oscar_kv.errors import OscarError

Hook = Callable[..., Any]  # takes the original, and then its arguments
_T = TypeVar("_T", bound=Callable[..., Any])
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass
class Patches:
    """Hooks that are applied together."""

    package: str  # "vllm"
    release: str  # "vLLM 0.35.0", for the message
    hooks: dict[str, Hook] = field(default_factory=dict)

    def around(self, target: str) -> Callable[[_T], _T]:
        """Register `hook(original, ...)`. Nothing is imported or changed before `check` or `apply`."""

        def register(hook: _T) -> _T:
            self.hooks[target] = hook
            return hook

        return register

    def check(self) -> None:
        for target, hook in self.hooks.items():
            self._compare(target, functools.partial(hook, None), self.resolve(target), we_call=False)

    def apply(self) -> None:
        """Wrap every target. It does not check signatures, so that hooks which only pass calls on fit any release."""
        originals = {target: self.resolve(target) for target in self.hooks}
        for target, original in originals.items():
            path, name = f"{self.package}.{target}".rsplit(".", 1)
            owner, wrapped = pkgutil.resolve_name(path), wrap(original, self.hooks[target])
            is_unbound = isinstance(inspect.getattr_static(owner, name), classmethod | staticmethod)
            setattr(owner, name, staticmethod(wrapped) if is_unbound else wrapped)

    def calls(self, target: str) -> Callable[[_T], _T]:
        """Check a typed stub of a function or class that we call, and replace it with the server's own.

        The stub may leave out parameters that have defaults. Of a dataclass, its annotated fields must exist too.
        """

        def check(stub: _T) -> _T:
            theirs = self.resolve(target)
            if inspect.isclass(stub):
                for name in inspect.get_annotations(stub) if is_dataclass(theirs) else ():
                    if name not in theirs.__dataclass_fields__ and not hasattr(theirs, name):
                        raise self.refusal(f"{target}.{name}", "it is missing")
                self._compare_methods(target, stub, theirs, (), we_call=True)
            else:
                self._compare(target, stub, theirs, we_call=True)
            return theirs

        return check

    def overrides(self, base: type, *, own: tuple[str, ...] = ()) -> Callable[[_T], _T]:
        """Check each method of a subclass or mixin against that of `base`, except those that are our `own`."""

        def check(subclass: _T) -> _T:
            target = f"{base.__module__.removeprefix(f'{self.package}.')}:{base.__name__}"
            self._compare_methods(target, subclass, base, own, we_call=False)
            return subclass

        return check

    def resolve(self, target: str) -> Any:
        try:
            return pkgutil.resolve_name(f"{self.package}.{target}")
        except (ImportError, AttributeError) as error:
            raise self.refusal(target, "it is missing") from error

    def refusal(self, target: str, reason: str) -> OscarError:
        return OscarError(
            f"The 2-bit cache could not hook into {self.package}.{target}: {reason}. "
            f"Install an unmodified {self.release}."
        )

    def _compare_methods(self, target: str, ours: Any, theirs: Any, skipped: tuple[str, ...], we_call: bool) -> None:
        for name in sorted(vars(ours).keys() - {*skipped, "__annotate_func__"}):  # Python 3.14 adds that one
            method = getattr(ours, name, None)
            if not inspect.isroutine(method) or getattr(method, "__module__", "") != ours.__module__:
                continue
            if not hasattr(theirs, name):
                raise self.refusal(f"{target}.{name}", "it is missing")
            self._compare(f"{target}.{name}", method, getattr(theirs, name), we_call)

    def _compare(self, target: str, ours: Hook, theirs: Hook, we_call: bool) -> None:
        expected, found = (list(inspect.signature(one).parameters.values()) for one in (ours, theirs))
        if (name := _first_difference(expected, found, we_call)) is not None:
            names = ", ".join(parameter.name for parameter in found)
            raise self.refusal(target, f"it takes ({names}), so `{name}` is new, gone or in another place")


def _first_difference(ours: list[Parameter], theirs: list[Parameter], we_call: bool) -> str | None:
    """The name of a parameter on which the two signatures disagree."""
    left = {one.name: one for one in theirs if one.kind not in _VARIADIC}
    positional = iter([one.name for one in theirs if one.kind in _POSITIONAL])
    for one in (one for one in ours if one.kind not in _VARIADIC):
        name = next(positional, None) if one.kind in _POSITIONAL else one.name
        if name not in (one.name, "self") or left.pop(name or "", None) is None:
            return one.name
    kinds = {one.kind for one in ours}
    for one in left.values():
        passed_on = Parameter.VAR_KEYWORD in kinds or (Parameter.VAR_POSITIONAL in kinds and one.kind in _POSITIONAL)
        if not (passed_on or (we_call and one.default is not Parameter.empty)):
            return one.name
    return None


def wrap(original: Hook, hook: Hook) -> Hook:
    @functools.wraps(original, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return wrapped
