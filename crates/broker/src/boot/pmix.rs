// SPDX-License-Identifier: MPL-2.0
//! Talks to a launcher's PMIx server, through a child process that lasts for the bootstrap.
//!
//! libpmix starts threads that take signals, changes the environment and loads other libraries. So the broker never
//! loads it. The child does, and answers each [`Request`] on the socket that is its standard input, in lines of JSON.

use std::env;
use std::ffi::CString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_pmix::client::Client;
use ferroflux_pmix::{Library, library};
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The subcommand of `flux` that calls [`run_pmix_client`].
pub const PMIX_CLIENT_COMMAND: &str = "pmix-client";

/// How long a broker waits for the others before it says so. It goes on waiting, since nodes may be slow to start.
const SILENT_WAIT: Duration = Duration::from_secs(30);

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Serialize, Deserialize)]
enum Request {
    /// The first. Its answer is the rank and the size.
    Connect,
    /// Puts a key, and waits until all processes have.
    Exchange {
        key: String,
        value: String,
    },
    Get {
        rank: Rank,
        key: String,
    },
    /// The last.
    Finalize,
}

/// The broker's side. The child ends with it.
pub struct PmixProcess {
    child: Child,
    socket: BufReader<UnixStream>,
}

impl PmixProcess {
    /// Connects to the launcher, and returns this broker's rank and the number of brokers too.
    pub fn connect() -> Result<(PmixProcess, Rank, u32)> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = Command::new(env::current_exe()?)
            .arg(PMIX_CLIENT_COMMAND)
            // The stores in shared memory work only if the library's version suits the server's. This one always does.
            .env("PMIX_MCA_gds", "hash")
            .stdin(OwnedFd::from(theirs))
            .spawn()?;
        let mut process = PmixProcess {
            child,
            socket: BufReader::new(ours),
        };
        let (rank, size) = process.call(&Request::Connect)?;
        Ok((process, rank, size))
    }

    pub fn exchange(&mut self, key: &str, value: String) -> Result<()> {
        let sent = send(self.socket.get_ref(), &Request::Exchange { key: key.into(), value });
        // A launcher does not end the wait for a process that has exited without ever connecting to it.
        if sent.is_ok() && !self.answers_within(SILENT_WAIT)? {
            let _ = writeln!(
                io::stderr(),
                "flux: still waiting for a broker in each of the launcher's processes; if only some of them start \
                 one, give -Sbroker.boot-method=single"
            );
        }
        self.answer_to(sent)
    }

    fn answers_within(&mut self, limit: Duration) -> io::Result<bool> {
        self.socket.get_ref().set_read_timeout(Some(limit))?;
        let is_late = self
            .socket
            .fill_buf()
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        self.socket.get_ref().set_read_timeout(None)?;
        Ok(!is_late)
    }

    pub fn get(&mut self, rank: Rank, key: &str) -> Result<Option<String>> {
        self.call(&Request::Get { rank, key: key.into() })
    }

    pub fn finalize(mut self) -> Result<()> {
        self.call(&Request::Finalize)
    }

    fn call<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let sent = send(self.socket.get_ref(), request);
        self.answer_to(sent)
    }

    /// Waits for the answer to a request, given the outcome of sending it.
    fn answer_to<T: DeserializeOwned>(&mut self, sent: Result<()>) -> Result<T> {
        match sent.and_then(|()| receive(&mut self.socket)) {
            Ok(Ok::<T, String>(value)) => Ok(value),
            Ok(Err(reason)) => Err(reason.into()),
            Err(_) => {
                let _ = self.child.kill();
                Err(format!("the process that loaded libpmix has ended ({})", self.child.wait()?).into())
            }
        }
    }
}

impl Drop for PmixProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

fn receive<T: DeserializeOwned>(socket: &mut BufReader<UnixStream>) -> Result<T> {
    let mut line = String::new();
    socket.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// The child's side. It returns after the last request, or after an error, which the broker reports.
pub fn run_pmix_client() -> io::Result<()> {
    // A fence may last for ever, and the broker may be killed meanwhile.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut socket = BufReader::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
    // This fails unless it is a socket, as when somebody runs the command by hand.
    socket.get_ref().local_addr()?;
    if let Err(error) = serve(&mut socket) {
        let _ = send(socket.get_ref(), &Err::<(), _>(error.to_string()));
    }
    Ok(())
}

fn serve(socket: &mut BufReader<UnixStream>) -> Result<()> {
    fn answer(socket: &BufReader<UnixStream>, value: impl Serialize) -> Result<()> {
        send(socket.get_ref(), &Ok::<_, String>(value))
    }

    let Request::Connect = receive(socket)? else {
        return Err("the first request must connect".into());
    };
    let library = Library::open(&libraries()).map_err(|error| {
        format!("{error}. Install the package libpmix2 or pmix, or add the launcher's libraries to LD_LIBRARY_PATH")
    })?;
    let client = Client::connect(library).map_err(|error| format!("can't reach the launcher's server: {error}"))?;
    let size = client.size()?.filter(|size| client.rank() < *size);
    answer(
        socket,
        (Rank(client.rank()), size.ok_or("the launcher gave no valid job size")?),
    )?;
    loop {
        match receive(socket)? {
            Request::Connect => return Err("it is connected already".into()),
            Request::Exchange { key, value } => {
                client.put(&CString::new(key)?, &CString::new(value)?)?;
                client.fence()?;
                answer(socket, ())?;
            }
            Request::Get { rank, key } => {
                let value = client.get(rank.0, &CString::new(key)?)?;
                answer(socket, value.map(|text| text.to_string_lossy()))?;
            }
            Request::Finalize => {
                client.finalize()?;
                return answer(socket, ());
            }
        }
    }
}

/// The places to look for libpmix, the best first. The launcher's daemon is an ancestor of this process, and the
/// library that it has loaded is sure to suit it. Slurm's belongs to root, so its memory map can't be read.
fn libraries() -> Vec<PathBuf> {
    let of_launcher = ferroflux_sys::process::ancestors(std::process::id()).find_map(library::mapped_by);
    of_launcher
        .into_iter()
        .chain(library::candidates(|name| env::var_os(name)))
        .collect()
}
