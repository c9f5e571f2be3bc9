// SPDX-License-Identifier: MPL-2.0
//! Which descriptor of which task an event is about.

use ferroflux_wire::proto::shell::Stream;
use mio::Token;

/// A number for a step that fits in a token. Those of the host's own descriptors have 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Serial(pub u32);

/// One of the descriptors of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Input,
    Output(Stream),
    Pmi,
}

const CHANNELS: [Channel; 4] =
    [Channel::Input, Channel::Output(Stream::Stdout), Channel::Output(Stream::Stderr), Channel::Pmi];

/// A descriptor that the host polls for a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    pub step: Serial,
    /// The task's position on the node.
    pub task: usize,
    pub channel: Channel,
}

impl From<Source> for Token {
    fn from(Source { step, task, channel }: Source) -> Token {
        let channel = CHANNELS.iter().position(|listed| *listed == channel).expect("every channel is listed");
        Token((step.0 as usize) << 32 | (task * CHANNELS.len() + channel))
    }
}

impl From<Token> for Source {
    fn from(Token(token): Token) -> Source {
        let low = token as u32 as usize;
        Source {
            step: Serial((token >> 32) as u32),
            task: low / CHANNELS.len(),
            channel: CHANNELS[low % CHANNELS.len()],
        }
    }
}
