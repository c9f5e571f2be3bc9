// SPDX-License-Identifier: MPL-2.0
//! `flux proxy`.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ferroflux_client::job::WaitStatus;
use ferroflux_client::{Client, Error, Locator, PROXY_REMOTE, Uri};
use ferroflux_sys::signal::{self, SignalQueue};
use ferroflux_sys::spawn::{Child, Command, SpawnEnvironment, SpawnError, Strings};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::command::Run;
use crate::output::warning;

const RECONNECT_INTERVAL: Duration = Duration::from_secs(2);
/// The most messages to take from the broker before the clients get a turn.
const BATCH: usize = 64;

/// Run a command or a shell against another instance, over one shared connection
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux proxy $(flux alloc --bg -N2) flux resource list")]
pub struct Proxy {
    /// Connect to a broker of any version, as is done anyway
    #[arg(short, long)]
    force: bool,
    /// Don't send SIGHUP to the command when the connection is lost
    #[arg(short, long)]
    nohup: bool,
    /// When the connection is lost, fail the open requests and keep trying to connect again
    #[arg(long)]
    reconnect: bool,
    /// The instance, as `flux uri` takes it, and then the command [default: $SHELL]; a lone word goes to the shell
    #[arg(required = true, trailing_var_arg = true, value_names = ["TARGET", "COMMAND"], num_args = 1..)]
    words: Vec<OsString>,
}

impl Run for Proxy {
    fn run(self) -> Result<ExitCode> {
        let uri = self.words[0].to_string_lossy().parse::<Locator>()?.resolve()?;
        let flux = Client::connect_to(&uri)?;
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(Uri::PROXY_DIRECTORY)
            .permissions(PermissionsExt::from_mode(0o700));
        let directory = builder.tempdir_in(ferroflux_sys::local::socket_tmpdir())?;
        let path = directory.path().join("local");
        let clients = ferroflux_broker::Proxy::bind(&path).with_context(|| format!("cannot listen at {path:?}"))?;
        let signals = SignalQueue::new(&[libc::SIGCHLD, libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM])?;
        let child = match self.spawn(&uri, &Uri::Local(path)) {
            Ok(child) => child,
            Err(error) => {
                warning!("flux-proxy: {error}");
                return Ok(error.exit_code().into());
            }
        };
        ProxySession {
            options: self,
            uri,
            link: ProxyLink::Up(Box::new(flux), clients),
            signals,
            child,
        }
        .run()
    }
}

impl Proxy {
    fn spawn(&self, instance: &Uri, socket: &Uri) -> Result<Child, SpawnError> {
        let shell = env::var_os("SHELL")
            .filter(|shell| !shell.is_empty())
            .unwrap_or_else(|| "/bin/sh".into());
        let arguments = match &self.words[1..] {
            [] => Strings::from_iter([shell.as_bytes()]),
            [line] => Strings::from_iter([shell.as_bytes(), b"-c", line.as_bytes()]),
            words => words.iter().map(|word| word.as_bytes()).collect(),
        };
        let mut environment = SpawnEnvironment::inherited();
        environment.set("FLUX_URI", socket.to_string());
        // It names a namespace of the instance that this process runs in.
        environment.remove("FLUX_KVS_NAMESPACE");
        match instance {
            Uri::Ssh {
                host, port: Some(port), ..
            } => environment.set(PROXY_REMOTE, format!("{host}:{port}")),
            Uri::Ssh { host, port: None, .. } => environment.set(PROXY_REMOTE, host),
            Uri::Local(_) => environment.remove(PROXY_REMOTE),
        }
        Command::new(&arguments, &environment).spawn()
    }
}

enum ProxyLink {
    Up(Box<Client>, ferroflux_broker::Proxy),
    /// The clients wait for the next try, which is due at this time.
    Retrying(Instant, ferroflux_broker::Proxy),
    /// The socket is closed, and only the command is waited for.
    Lost,
}

struct ProxySession {
    options: Proxy,
    uri: Uri,
    link: ProxyLink,
    signals: SignalQueue,
    child: Child,
}

impl ProxySession {
    fn run(mut self) -> Result<ExitCode> {
        loop {
            self.wait();
            // SIGINT and SIGQUIT come from the terminal, which has sent them to the command too.
            for number in self
                .signals
                .take()
                .filter(|number| [libc::SIGHUP, libc::SIGTERM].contains(number))
            {
                let _ = signal::kill(self.child.id(), number);
            }
            let status = self.child.try_wait()?;
            let link = std::mem::replace(&mut self.link, ProxyLink::Lost);
            match (status, link) {
                (None, link) => self.link = self.advance(link),
                (Some(status), link) => {
                    // The command may have sent messages that take no response just before it ended.
                    if let ProxyLink::Up(mut flux, mut clients) = link {
                        while exchange(&mut flux, &mut clients).is_ok_and(|sent| sent > 0) {}
                    }
                    return Ok(WaitStatus(status.into_raw()).exit_code().into());
                }
            }
        }
    }

    fn wait(&self) {
        let mut descriptors = vec![PollFd::new(&self.signals, PollFlags::IN)];
        let timeout = match &self.link {
            ProxyLink::Up(flux, clients) => {
                descriptors.extend(clients.descriptors());
                descriptors.extend((!clients.is_congested()).then(|| PollFd::new(flux, PollFlags::IN)));
                (clients.has_messages() || flux.has_buffered() && !clients.is_congested()).then_some(Duration::ZERO)
            }
            ProxyLink::Retrying(due, _) => Some(due.saturating_duration_since(Instant::now())),
            ProxyLink::Lost => None,
        };
        let _ = poll(
            &mut descriptors,
            timeout.and_then(|time| Timespec::try_from(time).ok()).as_ref(),
        );
    }

    fn advance(&self, link: ProxyLink) -> ProxyLink {
        match link {
            ProxyLink::Up(mut flux, mut clients) => match exchange(&mut flux, &mut clients) {
                Ok(_) => ProxyLink::Up(flux, clients),
                Err(error) => self.lose(clients, &error),
            },
            ProxyLink::Retrying(due, clients) if due <= Instant::now() => match Client::connect_to(&self.uri) {
                Ok(flux) => ProxyLink::Up(Box::new(flux), clients),
                Err(_) => ProxyLink::Retrying(Instant::now() + RECONNECT_INTERVAL, clients),
            },
            other => other,
        }
    }

    fn lose(&self, mut clients: ferroflux_broker::Proxy, error: &Error) -> ProxyLink {
        // The broker's last messages, such as the response to a shutdown, must still reach the clients.
        clients.flush();
        if self.options.reconnect {
            warning!("flux-proxy: {error}; trying to connect again");
            clients.reset(error);
            clients.flush();
            return ProxyLink::Retrying(Instant::now(), clients);
        }
        warning!("flux-proxy: {error}");
        if !self.options.nohup {
            for number in [libc::SIGHUP, libc::SIGCONT] {
                _ = signal::kill(self.child.id(), number);
            }
        }
        ProxyLink::Lost
    }
}

/// Forwards the waiting messages in both directions, and gives the number that went to the broker.
fn exchange(flux: &mut Client, clients: &mut ferroflux_broker::Proxy) -> Result<usize, Error> {
    let messages = clients.collect();
    for message in &messages {
        flux.queue_message(message)?;
    }
    flux.flush()?;
    for _ in 0..if clients.is_congested() { 0 } else { BATCH } {
        let Some(message) = flux.try_recv()? else { break };
        clients.deliver(message);
    }
    clients.flush();
    Ok(messages.len())
}
