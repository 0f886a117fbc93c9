# Shared by the scripts in this folder.
# shellcheck shell=bash disable=SC2034
set -euo pipefail

HACK=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
ROOT=$(dirname "$HACK")
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/guildry
PATH=$CACHE/tools/bin:$PATH

die() { echo "$(basename "$0"): $*" >&2; exit 1; }

usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2; exit 2; }

need() {
  for program in "$@"; do
    command -v "$program" >/dev/null || die "$program is not on PATH: install it and try again"
  done
}

# "kind" or "node"; PROVIDER overrides the guess.
provider() {
  case ${PROVIDER:-} in
    kind | node) echo "$PROVIDER" ;;
    "") if timeout 20 docker info >/dev/null 2>&1; then echo kind; else echo node; fi ;;
    *) die "PROVIDER is '$PROVIDER': set it to kind or node" ;;
  esac
}

apt_install() {
  local installed
  installed=$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed || true)
  ((installed == $#)) && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# conda_install PACKAGE...: puts conda-forge's builds on the PATH of these scripts.
conda_install() {
  local verb=install package missing=()
  for package in "$@"; do
    compgen -G "$CACHE/tools/conda-meta/${package/=/-}[-.][0-9]*.json" >/dev/null || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  need micromamba
  [[ -d $CACHE/tools/conda-meta ]] || verb=create
  micromamba "$verb" -q -y -p "$CACHE/tools" -c conda-forge "${missing[@]}" >&2
}
