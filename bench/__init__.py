# SPDX-License-Identifier: MPL-2.0
"""The benchmarks behind docs/reference/performance.md. Run them with `python3 -m bench`."""
