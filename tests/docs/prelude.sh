# Read by bash before the examples of a page. The test sets $scratch.
set -e -o pipefail

# Starts a gateway in place of the last one on its port, and returns once it listens.
start_gateway() {
  local port=$REHIT_PORT
  if [[ "$*" =~ --port[\ =]([0-9]+) ]]; then port=${BASH_REMATCH[1]}; fi
  local files=$scratch/gateway-$port
  if [ -f "$files.pid" ] && kill "$(cat "$files.pid")" 2>/dev/null; then wait "$(cat "$files.pid")" || true; fi
  : >"$files.log"
  command "$@" >>"$files.log" 2>&1 &
  echo $! >"$files.pid"
  until grep -q 'is listening on' "$files.log"; do
    kill -0 $! 2>/dev/null || { cat "$files.log"; return 1; }
    sleep 0.05
  done
}

rehit() {
  if [[ $1 == serve && ! "$*" =~ --check|--help ]]; then start_gateway rehit "$@"; else command rehit "$@"; fi
}

torchrun() {
  if [[ "$*" == *'rehit serve'* ]]; then start_gateway torchrun "$@"; else command torchrun "$@"; fi
}

# An HTTP error fails the example, unless the example asks for one.
curl() {
  if [[ "$*" == *only-if-cached* ]]; then command curl "$@"; else command curl --fail-with-body "$@"; fi
}

# Nothing is installed or cloned. These leave what later commands look for, and test_manual.py checks their arguments.
pip() { :; }
uv() { :; }
docker() { :; }
fake_environment() { mkdir -p "$1/bin" && touch "$1/bin/activate" && ln -sf "$(type -P rehit)" "$1/bin/"; }

git() {
  if [[ $1 == clone ]]; then mkdir -p rehit && cp -R examples rehit/; else command git "$@"; fi
}

python() {
  case "$1 $2" in
    '-m pip') ;;
    '-m venv') fake_environment "$3" ;;
    *) command python "$@" ;;
  esac
}
python3() { python "$@"; }

make() {
  fake_environment .venv
  if [[ $1 == run ]]; then
    local arguments=${2#ARGS=}
    rehit serve ${arguments:---model HuggingFaceTB/SmolLM2-135M-Instruct}
  fi
}
