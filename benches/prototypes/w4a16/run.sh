#!/bin/bash
# Usage: run.sh JOBS [WRAPPER...]. Compiles what the jobs need, side by side, and then checks and times them.
set -euo pipefail
export SOURCES=$(dirname "$(realpath "$0")")
jobs=$(grep -v -e '^#' -e '^$' "$1")
shift
mkdir -p "${BUILD:=/tmp/w4a16}" && cd "$BUILD"

# A target's name is its source and its definitions, between commas.
build() {
    local flags=(-std=c++17 -gencode=arch=compute_90a,code=sm_90a)
    [[ -e $1 && -z $(find "$SOURCES" -name '*.cu*' -newer "$1") ]] && return
    if [[ $1 == bench ]]; then nvcc "${flags[@]}" -O1 -o bench "$SOURCES/bench.cu"; return; fi
    local name=${1%.cubin}
    nvcc "${flags[@]}" -cubin -Xptxas -warn-spills "-D${name#*,}" -o "$1" "$SOURCES/${name%%,*}.cu" 2>&1 | sed "s/^/$name: /"
    [[ -e $1 ]]
}
export -f build
{
    echo bench
    awk '{ rest = "FORMAT=" $3 "," $5 ".cubin" }
         $1 == "matmul" { split("FIRST SECOND BOTH", names); for (each in names) print "matmul,PROJECTIONS=" names[each] "," rest }
         $1 == "one_token" { print "one_token," rest }' <<<"$jobs" | sort -u
} | xargs -P "$(nproc)" -n 1 bash -c 'build "$0"'
"$@" ./bench <<<"$jobs"
