// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: processes, signals and hardware on Linux.
