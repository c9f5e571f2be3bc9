# SPDX-License-Identifier: MPL-2.0
"""A client that pings the job manager every few milliseconds. It is run by `flux python`.

For each line on its standard input, it prints the seconds of the longest wait since the line before.
"""

import select
import sys
import time

import flux

PAUSE = 0.002


def main() -> None:
    handle, longest = flux.Flux(), 0.0
    while True:
        began = time.perf_counter()
        handle.rpc("job-manager.ping", {}).get()
        longest = max(longest, time.perf_counter() - began)
        is_asked, _, _ = select.select([sys.stdin], [], [], PAUSE)
        if is_asked:
            if not sys.stdin.readline():
                return
            print(longest, flush=True)
            longest = 0.0


main()
