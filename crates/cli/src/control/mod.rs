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
pub mod targets;
mod timeleft;
mod update;
mod urgency;
mod wait;

use crate::command::Command;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<cancel::Cancel>("cancel"),
    Command::new::<update::Update>("update"),
    Command::new::<cancel::Cancel>("job cancel"),
    Command::new::<resize::Grow>("job grow"),
    Command::new::<kill::Kill>("job kill"),
    Command::new::<kill::KillAll>("job killall"),
    Command::new::<last::Last>("job last"),
    Command::new::<memo::Memo>("job memo"),
    Command::new::<purge::Purge>("job purge"),
    Command::new::<raise::Raise>("job raise"),
    Command::new::<raise::RaiseAll>("job raiseall"),
    Command::new::<requeue::Requeue>("job requeue"),
    Command::new::<resize::Shrink>("job shrink"),
    Command::new::<timeleft::TimeLeft>("job timeleft"),
    Command::new::<urgency::SetUrgency>("job urgency"),
    Command::new::<wait::Wait>("job wait"),
    Command::new::<queue::Disable>("queue disable"),
    Command::new::<queue::Drain>("queue drain"),
    Command::new::<queue::Enable>("queue enable"),
    Command::new::<queue::Idle>("queue idle"),
    Command::new::<queue::List>("queue list"),
    Command::new::<queue::Start>("queue start"),
    Command::new::<queue::Status>("queue status"),
    Command::new::<queue::Stop>("queue stop"),
    Command::new::<housekeeping::Kill>("housekeeping kill"),
    Command::new::<housekeeping::List>("housekeeping list"),
];
