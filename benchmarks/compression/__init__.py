"""KV compression on SmolLM2-135M-Instruct: each method's cost, the papers' claims, and kvpress.

The work is done in parts. With COMPRESSION_PARTS set to a folder, finished parts are kept there and not
measured again.
"""


def main() -> None:
    from benchmarks.compression.report import write_report
    from benchmarks.compression.study import open_study

    with open_study() as study:
        write_report(study)
