"""Trains the semantic matcher across three clients on loopback. No question leaves its client's process.

    python examples/federated.py [A.csv B.csv C.csv] [--out FOLDER]

Each file holds one client's labelled pairs (columns a, b, same). Without files, the clients make up some.
"""

import os

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # Flower reads this as it is imported

import argparse
import itertools
import multiprocessing
import socket
from pathlib import Path

from rehit.semantic.federated.client import join
from rehit.semantic.federated.server import serve
from rehit.semantic.pairs import read_pairs

WORDINGS = ("How do I {}?", "I need to {}.", "What is the way to {}?", "Could you help me {}, please?")
NEEDS = (
    ("track my parcel", "return my parcel", "redirect my parcel", "insure my parcel", "collect my parcel"),
    ("book a room", "cancel a room", "upgrade a room", "pay for a room", "check out of a room"),
    ("renew a library book", "reserve a library book", "donate a library book", "find a library book"),
)


def made_up_pairs(needs):
    questions = [(wording.format(need), need) for need in needs for wording in WORDINGS]
    return [(a, b, one == other) for (a, one), (b, other) in itertools.combinations(questions, 2)]


def client(number, address, file, folder):
    pairs = read_pairs(file) if file else made_up_pairs(NEEDS[number])
    own = join(address, pairs, dimensions=min(128, len(pairs) // 2))
    own.save(folder / f"client-{number}.projection")
    print(f"Client {number}: {own.matrix.shape[1]} dimensions, threshold {own.threshold:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, default=[None] * len(NEEDS))
    parser.add_argument("--out", type=Path, default=Path("federated"))
    args = parser.parse_args()
    for file in filter(None, args.files):
        read_pairs(file)  # a bad file should stop the run here, not leave the server waiting
    args.out.mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    context = multiprocessing.get_context("spawn")
    clients = [
        context.Process(target=client, args=(number, address, file, args.out), daemon=True)
        for number, file in enumerate(args.files)
    ]
    for process in clients:
        process.start()
    shared = serve(address, clients=len(clients))
    for process in clients:
        process.join()

    path = args.out / "shared.projection"
    shared.save(path)
    print(f"New users: rehit serve --semantic --projection {path} --similarity {shared.threshold:.2f}")


if __name__ == "__main__":
    main()
