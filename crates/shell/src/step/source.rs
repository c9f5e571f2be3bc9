// SPDX-License-Identifier: MPL-2.0
//! Which descriptor of which task an event is about.

use ferroflux_wire::proto::shell::Stream;
use mio::Token;

/// A number for a step that fits in a token. Those of the host's own descriptors have 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StepSerial(pub u32);

/// One of the descriptors of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskChannel {
    Input,
    Output(Stream),
    Pmi,
    /// The listener or the socket of the step's PMIx server, which counts as the first task's.
    Pmix,
}

const CHANNELS: [TaskChannel; 5] = [
    TaskChannel::Input,
    TaskChannel::Output(Stream::Stdout),
    TaskChannel::Output(Stream::Stderr),
    TaskChannel::Pmi,
    TaskChannel::Pmix,
];

/// A descriptor that the host polls for a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventSource {
    pub step: StepSerial,
    /// The task's position on the node.
    pub task: usize,
    pub channel: TaskChannel,
}

impl From<EventSource> for Token {
    fn from(EventSource { step, task, channel }: EventSource) -> Token {
        let channel = CHANNELS
            .iter()
            .position(|listed| *listed == channel)
            .expect("every channel is listed");
        Token((step.0 as usize) << 32 | (task * CHANNELS.len() + channel))
    }
}

impl From<Token> for EventSource {
    fn from(Token(token): Token) -> EventSource {
        let low = token as u32 as usize;
        EventSource {
            step: StepSerial((token >> 32) as u32),
            task: low / CHANNELS.len(),
            channel: CHANNELS[low % CHANNELS.len()],
        }
    }
}
