"""What to tell the user about each cause, and the settings that remove it."""

from collections.abc import Iterable
from typing import NamedTuple

from rehit.pipeline.lookup.forgone import USUAL_TTLS
from rehit.pipeline.options import Group
from rehit.protocols.ignore import IgnoreRule
from rehit.replay.explain.volatile import rule_as_toml

EVERY_KEY = Group("every-key", ("*",))


class Fix(NamedTuple):
    kind: str
    title: str
    detail: str
    toml: str = ""


def _setting(name: str, value: str) -> str:
    return f"{name} = {value}  # above every [table], in place of any earlier {name}"


def _tables(text: str) -> str:
    return text.replace("]]\n", "]]  # at the end of the file\n", 1)


END_USER = Fix(
    "end-user",
    "The same request from different end users",
    "The end user counts in the key. Share answers only if the upstream does not tailor them to the user.",
    _setting("share_users", "true"),
)
SAMPLED = Fix(
    "sampled",
    "Repeats with a temperature above 0",
    "Each asks for a new sample. Share them if any good answer will do, or send temperature 0, a seed or "
    "Rehit-Sample with the requests that may repeat.",
    _setting("samples", '"shared"'),
)
PREFIX = Fix(
    "prefix",
    "Long prompt prefixes that the provider could cache",
    "These requests miss, but begin like a recent one and mark no cache breakpoint. The fix lowers their "
    "price and adds no hits.",
    _setting("prompt_caching", '"auto"'),
)
REMOTE_CONTENT = Fix(
    "remote-content",
    "Repeats that give an image or a file by URL",
    "What is behind a URL can change. Send Rehit-TTL with these requests to say how long it holds.",
)
UNUSABLE = Fix(
    "unusable",
    "Answers that do not fit the request's schema or tools",
    "Such an answer is never stored, so each repeat asks again. Use strict output, or another model.",
)


def for_prompt(kind: str, rules: Iterable[IgnoreRule]) -> Fix:
    """`kind` is `timestamp` or `id`."""
    return Fix(
        kind,
        f"{'An id' if kind == 'id' else 'A timestamp'} in the system prompt",
        "Ignore it only if the answer does not depend on it. Removing it from the prompt also restores the "
        "provider's prefix cache, which no rule can.",
        _tables("\n\n".join(map(rule_as_toml, rules))),
    )


def for_header(name: str) -> Fix:
    return Fix(
        "header",
        f"The header {name} differs between calls",
        "A header that rehit does not know counts in the key. Ignore it only if it cannot change the answer.",
        _tables(rule_as_toml(IgnoreRule(header=name))),
    )


def for_field(name: str) -> Fix:
    return Fix(
        "field",
        f"The field {name} differs between calls",
        "A field that rehit does not know counts in the key. Ignore it only if it cannot change the answer.",
        _tables(rule_as_toml(IgnoreRule(field=name))),
    )


def for_keys(are_rotating: bool) -> Fix:
    return Fix(
        "keys",
        "API keys that rotate" if are_rotating else "The same request under different API keys",
        'Each key is a tenant with its own cache. "*" lets every caller with a key read the others\' '
        'answers, so use it only if all are yours. Otherwise list the keys, each as "env:VARIABLE".',
        _tables(f'[[groups]]\nname = "{EVERY_KEY.name}"\nmembers = ["*"]'),
    )


def for_ttl(name: str) -> Fix:
    return Fix(
        "ttl",
        "Entries expire before they are asked for again",
        "Keep them longer only if an answer of that age is still right.",
        _setting("ttl", f'"{name}"'),
    )


def for_size(num_bytes: int) -> Fix:
    megabytes = num_bytes // 10**6
    return Fix(
        "size",
        "Entries are evicted before they are asked for again",
        "The store is too small for this traffic.",
        _setting("max_size", f'"{megabytes}MB"' if megabytes < 1000 else f'"{megabytes // 1000}GB"'),
    )


def for_route(route: str) -> Fix:
    return Fix(
        "route",
        f"The route {route} is not cached",
        "No setting caches it. Use a cached route for the same work, or wrap the call in cache.memoize.",
    )


def round_size(num_bytes: float) -> int:
    """The next of 1 MB, 2 MB, 5 MB, 10 MB and so on."""
    sizes: Iterable[int] = (step * 10**power for power in range(6, 18) for step in (1, 2, 5))
    return next(size for size in sizes if size >= num_bytes)


def longer_ttls(ttl: float) -> dict[str, float]:
    return {name: seconds for name, seconds in USUAL_TTLS.items() if seconds > ttl}


def as_config(fixes: Iterable[Fix]) -> str:
    """TOML wants plain settings before the first table."""
    ordered = sorted((fix for fix in fixes if fix.toml), key=lambda fix: fix.toml.startswith("["))
    return "\n\n".join(fix.toml for fix in ordered)
