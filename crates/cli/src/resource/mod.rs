// SPDX-License-Identifier: MPL-2.0
//! `flux R`, which works on resource sets as text, and `flux resource`, which talks to the resource service.

mod admin;
mod algebra;
mod decode;
mod drain;
mod encode;
mod eventlog;
mod filter;
mod graph;
mod layout;
mod list;
mod status;
mod stream;
mod view;

use crate::command::Command;

/// The commands of this area.
pub const COMMANDS: &[Command] = &[
    Command::new::<encode::Encode>("R encode"),
    Command::new::<encode::ParseConfig>("R parse-config"),
    Command::new::<decode::Decode>("R decode"),
    Command::new::<decode::ResourceVerifyArgs>("R verify"),
    Command::new::<algebra::ResourceAppendArgs>("R append"),
    Command::new::<algebra::Diff>("R diff"),
    Command::new::<algebra::Intersect>("R intersect"),
    Command::new::<algebra::Remap>("R remap"),
    Command::new::<algebra::Rerank>("R rerank"),
    Command::new::<algebra::SetProperty>("R set-property"),
    Command::new::<list::ResourceListArgs>("resource list"),
    Command::new::<list::ResourceInfoArgs>("resource info"),
    Command::new::<list::Emit>("resource R"),
    Command::new::<status::ShowStatus>("resource status"),
    Command::new::<drain::DrainNodes>("resource drain"),
    Command::new::<drain::UndrainNodes>("resource undrain"),
    Command::new::<eventlog::ResourceEventlogArgs>("resource eventlog"),
    Command::new::<graph::Draw>("resource graph"),
    Command::new::<admin::AddProperty>("resource property add"),
    Command::new::<admin::RemoveProperty>("resource property remove"),
    Command::new::<admin::ReloadInventory>("resource reload"),
    Command::new::<admin::Mute>("resource acquire-mute"),
];
