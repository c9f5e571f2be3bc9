// SPDX-License-Identifier: MPL-2.0
//! Commands that act on jobs and queues through the job manager.

mod cancel;
mod housekeeping;
mod kill;
mod last;
mod memo;
mod purge;
mod queue;
mod raise;
mod requeue;
mod resize;
pub mod selection;
pub mod targets;
mod timeleft;
mod update;
mod urgency;
mod wait;

use crate::command::Command;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<cancel::CancelArgs>("cancel"),
    Command::new::<update::UpdateArgs>("update"),
    Command::new::<cancel::CancelArgs>("job cancel"),
    Command::new::<resize::ResizeGrowArgs>("job grow"),
    Command::new::<kill::KillArgs>("job kill"),
    Command::new::<kill::KillAllArgs>("job killall"),
    Command::new::<last::Last>("job last"),
    Command::new::<memo::MemoArgs>("job memo"),
    Command::new::<purge::PurgeArgs>("job purge"),
    Command::new::<raise::RaiseArgs>("job raise"),
    Command::new::<raise::RaiseAllArgs>("job raiseall"),
    Command::new::<requeue::RequeueArgs>("job requeue"),
    Command::new::<resize::ResizeShrinkArgs>("job shrink"),
    Command::new::<timeleft::TimeLeft>("job timeleft"),
    Command::new::<urgency::SetUrgencyArgs>("job urgency"),
    Command::new::<wait::WaitArgs>("job wait"),
    Command::new::<queue::Disable>("queue disable"),
    Command::new::<queue::QueueWaitDrainArgs>("queue drain"),
    Command::new::<queue::Enable>("queue enable"),
    Command::new::<queue::Idle>("queue idle"),
    Command::new::<queue::QueueListArgs>("queue list"),
    Command::new::<queue::QueueStartArgs>("queue start"),
    Command::new::<queue::QueueStatusArgs>("queue status"),
    Command::new::<queue::Stop>("queue stop"),
    Command::new::<housekeeping::HousekeepingKillArgs>("housekeeping kill"),
    Command::new::<housekeeping::HousekeepingListArgs>("housekeeping list"),
];
