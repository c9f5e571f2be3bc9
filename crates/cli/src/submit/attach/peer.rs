// SPDX-License-Identifier: MPL-2.0
//! How flux-core's job shell takes input and serves a terminal, for jobs in its instances.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ferroflux_client::{Client, Error, Message};
use ferroflux_format::{Idset, Rank};
use ferroflux_wire::proto::exec::{self, Stdin};
use ferroflux_wire::{Empty, Json, Matchtag, json_body, rpc};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::terminal::TerminalSize;

/// The key that ends the input of a terminal.
const CONTROL_D: &[u8] = b"\x04";

/// The context of the `shell.init` event (RFC 50).
#[derive(Clone, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct PeerShellInit {
    service: String,
    leader_rank: Rank,
    /// Set if a user is expected at the job's terminal. It is the name of the terminal's method.
    pty: Option<Json>,
}

/// An I/O object of RFC 24.
#[derive(Serialize, Deserialize)]
struct Input(Json);

/// A request to the terminal that has one response.
#[derive(Serialize, Deserialize)]
struct TellTerminal(Json);

/// The request whose responses are the terminal's output.
#[derive(Serialize, Deserialize)]
struct WatchTerminal(Json);

json_body!(Input, TellTerminal, WatchTerminal);
rpc!(Input => Empty, "shell.stdin");
rpc!(TellTerminal => Empty, "shell.terminus.0");
rpc!(WatchTerminal => stream Json, "shell.terminus.0");

impl PeerShellInit {
    pub fn is_interactive(&self) -> bool {
        self.pty.is_some()
    }

    /// Whether the shell serves the terminal itself, and keeps the terminal's output out of the job's output.
    pub fn serves_terminal(&self) -> bool {
        !self.service.starts_with(exec::SERVICE) && self.pty.as_ref().is_some_and(|method| method == "terminus.0")
    }

    /// Asks for the terminal's output. [`terminal_output`] reads the responses.
    pub fn watch_terminal(&self, flux: &mut Client, size: Option<TerminalSize>) -> Result<Matchtag, Error> {
        let size = size.unwrap_or(TerminalSize { rows: 24, cols: 80 });
        let request = WatchTerminal(json!({"type": "attach", "mode": "rw", "winsize": size}));
        Ok(flux.send_to_service(self.leader_rank, &self.service, &request)?.tag())
    }

    pub fn resize(&self, flux: &mut Client, size: TerminalSize) -> Result<(), Error> {
        self.tell_terminal(flux, json!({"type": "resize", "winsize": size}))
            .map(drop)
    }

    /// Sends input, to the terminal if the shell serves one.
    pub fn send(&self, flux: &mut Client, piece: &Stdin) -> Result<Matchtag, Error> {
        if self.serves_terminal() {
            let data = BASE64.encode(if piece.eof { CONTROL_D } else { &piece.data });
            return self.tell_terminal(flux, json!({"type": "data", "encoding": "base64", "data": data}));
        }
        let rank = piece.ranks.as_ref().map_or("all".into(), Idset::to_string);
        let input = if piece.eof {
            json!({"stream": "stdin", "rank": rank, "eof": true})
        } else {
            json!({"stream": "stdin", "rank": rank, "encoding": "base64", "data": BASE64.encode(&piece.data)})
        };
        Ok(flux
            .send_to_service(self.leader_rank, &self.service, &Input(input))?
            .tag())
    }

    fn tell_terminal(&self, flux: &mut Client, request: Json) -> Result<Matchtag, Error> {
        Ok(flux
            .send_to_service(self.leader_rank, &self.service, &TellTerminal(request))?
            .tag())
    }
}

/// The bytes that a response to [`PeerShellInit::watch_terminal`] brings. `None` once the terminal is gone.
pub fn terminal_output(response: Message) -> Option<Vec<u8>> {
    let response: Json = response.into_result().ok()?;
    let data = response["data"].as_str().unwrap_or_default();
    Some(if response["encoding"] == "base64" {
        BASE64.decode(data).unwrap_or_default()
    } else {
        data.into()
    })
}
