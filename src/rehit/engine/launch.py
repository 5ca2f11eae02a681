"""Turns the extra processes that torchrun started into worker ranks."""

from rehit.engine.options import EngineOptions, launched_rank


def follow_if_launched(name: str, options: EngineOptions) -> None:
    """Under torchrun, every rank but 0 runs rank 0's commands until told to stop, and then exits."""
    if rank := launched_rank(options):
        from rehit.engine.backends.ranks import follow

        follow(name, options, rank)
        raise SystemExit(0)
