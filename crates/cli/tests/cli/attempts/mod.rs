// SPDX-License-Identifier: MPL-2.0
//! Jobs that run more than once, and the use that is measured for each attempt.

mod causes;
mod execution;
mod faulty_nodes;
mod following;
mod launch_faults;
mod listing;
mod other_release;
mod pausing;
mod requeuing;
mod task_surroundings;
mod task_usage;
