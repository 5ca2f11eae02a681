"""Say how many users' caches fit in memory."""

import argparse

from rehit.cli.common import print_json
from rehit.cli.kv.shared import at_least, print_table
from rehit.core.errors import ConfigError
from rehit.core.units import format_size, parse_size
from rehit.kv import planning
from rehit.kv.compression.names import DEFAULT_KEEP, FULL

_USUAL = ("int8", "int4", "aqua", "kvzip", "kvzip+int4")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--memory", required=True, metavar="SIZE", help="memory for the KV cache, such as 8GB")
    add("--context", type=at_least(1), metavar="N", help="tokens for each user (the model's longest)")
    add(
        "--method",
        nargs="+",
        default=_USUAL,
        metavar="NAME",
        help="methods such as kvzip+int4 (five common ones)",
    )
    add(
        "--keep",
        type=float,
        default=DEFAULT_KEEP,
        metavar="SHARE",
        help=f"the share to keep ({DEFAULT_KEEP})",
    )
    add(
        "--dtype",
        choices=planning.VALUE_BYTES,
        default="float16",
        help="the full cache's precision (float16)",
    )


def run(args: argparse.Namespace) -> None:
    memory, shape = parse_size(args.memory, "--memory"), planning.read_shape(args.model)
    context = args.context or shape.max_tokens
    if context is None:
        raise ConfigError("The model's configuration gives no longest context: pass --context")
    if context > (shape.max_tokens or context):
        raise ConfigError(
            f"--context is {context:,}, but the model takes {shape.max_tokens:,} tokens at most"
        )
    methods = dict.fromkeys([FULL, *args.method])
    plans = [planning.plan(shape, method, args.keep, context, memory, args.dtype) for method in methods]
    if args.json:
        rows = [plan._asdict() for plan in plans]
        print_json({"model": args.model, "context": context, "memory": memory, "plans": rows})
        return
    print(
        f"{args.model}: {shape.num_layers} layers with {shape.num_kv_heads} KV heads of {shape.head_size}. "
        f"{context:,} tokens a user, in {format_size(memory)}."
    )
    cells = [
        (method, f"{keep:g}", f"{per_token:,}", format_size(per_user), f"{users:,}")
        for method, keep, per_token, per_user, _, users, _ in plans
    ]
    print_table(("Method", "Keep", "Bytes a token", "For each user", "Users"), cells)
    for plan in plans:
        if plan.note:
            print(f"{plan.method}: {plan.note}")
