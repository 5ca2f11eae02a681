"""`rehit warm`: fills the cache ahead of time."""

import argparse
import asyncio
import math
import os
import sys
from collections.abc import Callable
from datetime import datetime

from rehit.cli.common import add_setting_arguments, print_result, progress_bar, settings_from
from rehit.cli.remote import gateway_url
from rehit.cli.table_options import add_table_arguments, table_options
from rehit.core.errors import ConfigError, RehitError
from rehit.files.reading import TableOptions
from rehit.replay.warm.options import WarmOptions, Window
from rehit.replay.warm.plan import learn_follow_ups, plan_requests, why_left_out
from rehit.replay.warm.warmer import Warmer, WarmReport

_PASSED_AS_GIVEN = (
    "key_header model tenant num_follow_ups concurrency max_requests max_tokens max_money".split()
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a log or question list")
    add("--gateway", metavar="URL", help="the running gateway (--host and --port)")
    add("--key-env", metavar="NAME", help="the variable with the tenant's API key")
    add("--key-header", default="", metavar="NAME", help="the header for that key (the API's own)")
    add("--model", default="", metavar="NAME", help="the model for rows without one")
    add("--tenant", default="", metavar="NAME", help="whose logged requests to take, or `all`")
    add("--follow-ups", metavar="LOG", help="also fetch this log's likely next turns")
    add("--num-follow-ups", type=_above_zero(int), default=2, metavar="N", help="next turns per request (2)")
    add("--between", metavar="HH:MM-HH:MM", help="run only in these local hours")
    add("--concurrency", type=_above_zero(int), default=4, metavar="N", help="requests at once (4)")
    add(
        "--rate", type=_above_zero(float), default=math.inf, metavar="N", help="limit the requests per second"
    )
    for name, kind in (("requests", int), ("tokens", int), ("money", float)):
        text = f"limit the {name} spent upstream"
        add(f"--max-{name}", type=_above_zero(kind), default=math.inf, metavar="N", help=text)
    add_table_arguments(parser)
    add("--dry-run", action="store_true", help="count the requests, and send nothing")
    add_setting_arguments(parser, ("host", "port", "samples", "share_users"))


def run(args: argparse.Namespace) -> None:
    with table_options(args) as table:
        options = _options(args, table)
        requests, left_out = plan_requests(args.file, options, takes_unowned=bool(args.follow_ups))
        follow_ups = learn_follow_ups(args.follow_ups, options) if args.follow_ups else None
    result = WarmReport(planned=len(requests))
    if not args.dry_run:
        if options.window and (wait := options.window.seconds_to_open(datetime.now())):
            print(f"Waiting {math.ceil(wait / 60)} minutes for {args.between}.", file=sys.stderr)
        with progress_bar() as bars:
            task = bars.add_task("Warming")
            warmer = Warmer(
                options, follow_ups, lambda done, total: bars.update(task, completed=done, total=total)
            )
            result = asyncio.run(warmer.run(requests))
    text = f"{result.planned:,} distinct requests; none was sent." if args.dry_run else _summary(result)
    result.left_out = left_out
    print_result(args, result, f"{text} {why_left_out(left_out)}".rstrip())
    if result.failed:
        raise RehitError(f"{result.failed:,} requests failed. The last: {result.last_error!a}")


def _options(args: argparse.Namespace, table: TableOptions) -> WarmOptions:
    api_key = os.environ.get(args.key_env, "").strip() if args.key_env else ""
    if args.key_env and not api_key:
        # The message leaves out the name, in case the user passed the key itself.
        raise ConfigError(
            "--key-env takes the name of a variable that holds the key, and that one is not set"
        )
    if not (api_key.isascii() and api_key.isprintable()):
        raise ConfigError("the key of --key-env holds a character that no header can carry")
    return WarmOptions(
        gateway=gateway_url(args),
        pipeline=settings_from(args).pipeline_options(),
        api_key=api_key,
        table=table,
        window=Window.parse(args.between) if args.between else None,
        per_second=args.rate,
        **{name: getattr(args, name) for name in _PASSED_AS_GIVEN},
    )


def _above_zero(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < 1e15:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return number


def _summary(result: WarmReport) -> str:
    fetched = f"{result.fetched:,} fetched" + f" ({result.follow_ups:,} follow-ups)" * bool(result.follow_ups)
    spent = f"{result.tokens:,} tokens" + ("" if result.money is None else f", costing {result.money:.4f}")
    stopped = f" Stopped by {result.stopped_by}." if result.stopped_by else ""
    counts = f"{fetched}, {result.already_cached:,} already cached, {result.failed:,} failed"
    return f"{counts}. Spent {spent}.{stopped}"
