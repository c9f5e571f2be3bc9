# SPDX-License-Identifier: MPL-2.0
# Sourced by the scripts beside it.

# Runs a command under a heading, and says how long it took.
step() {
    local TIMEFORMAT="== $*: %0R s, and %0U + %0S s of processor time"
    printf '\n== %s\n' "$*"
    time "$@"
}
