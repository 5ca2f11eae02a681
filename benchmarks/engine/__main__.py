import sys

from benchmarks.engine import main

main(sys.argv[1:])
