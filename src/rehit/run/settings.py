"""The settings of a private gateway."""

from msgspec.structs import replace

from rehit.settings.gateway import Settings


def for_a_run(settings: Settings) -> Settings:
    """A first run must behave as if uncached, so a request that names no temperature is a sample too."""
    return replace(settings, samples=settings.samples or ("shared" if settings.semantic else "all"))
