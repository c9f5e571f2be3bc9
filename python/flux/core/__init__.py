# SPDX-License-Identifier: MPL-2.0
"""The connection to an instance."""
