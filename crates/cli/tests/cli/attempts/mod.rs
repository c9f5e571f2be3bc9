// SPDX-License-Identifier: MPL-2.0
//! Jobs that run more than once, and the use that is measured for each attempt.

mod execution;
mod other_release;
mod requeuing;
mod task_usage;
