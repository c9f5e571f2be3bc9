// SPDX-License-Identifier: MPL-2.0
//! PMI for a process that has no launcher.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use crate::{KeyScope, PmiAction, Server, ServerConfig};

/// A stream for a [`crate::Client`] whose other end is the server of a program of one process.
#[derive(Debug)]
pub struct Singleton {
    server: Server,
    responses: VecDeque<u8>,
}

impl Default for Singleton {
    fn default() -> Self {
        let config = ServerConfig {
            kvs_name: "singleton".into(),
            universe_size: 1,
            appnums: vec![0],
            scope: KeyScope::Whole,
        };
        Self {
            server: Server::new(config),
            responses: VecDeque::new(),
        }
    }
}

impl Write for Singleton {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.server.receive(0, bytes);
        while let Some(action) = self.server.poll() {
            // After an abort or a broken line nothing more is sent, which reads as a closed connection.
            if let PmiAction::Send { line, .. } = action {
                self.responses.extend(line.bytes());
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Singleton {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.responses.read(buffer)
    }
}
