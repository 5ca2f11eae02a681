"""Turns the extra processes that torchrun started into worker ranks."""

from rehit.engine.options import EngineOptions, launched_rank


def follow_if_launched(name: str, options: EngineOptions) -> None:
    """In every process that torchrun started but the first: serve the first until it stops, then exit."""
    if rank := launched_rank(options):
        from rehit.engine.backends.ranks import follow

        follow(name, options, rank)
        raise SystemExit(0)
