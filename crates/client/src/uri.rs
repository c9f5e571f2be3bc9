// SPDX-License-Identifier: MPL-2.0
//! The address of a broker, and the socket that it leads to.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::str::FromStr;
use std::{env, fmt};

use ferroflux_sys::hostname;
use ferroflux_wire::Error;

/// Where a system instance listens.
const SYSTEM_SOCKET: &str = "/run/flux/local";

/// The address of a broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Uri {
    /// `local://PATH`: a socket on this host.
    Local(PathBuf),
    /// `ssh://[USER@]HOST[:PORT]/PATH`: a socket on another host, reached through `flux relay`.
    Ssh {
        /// The host, after its user if one was given.
        host: String,
        /// The port of its ssh server.
        port: Option<u16>,
        /// The socket on that host.
        path: PathBuf,
    },
}

impl Uri {
    /// How the name of the directory that holds the socket of a `flux proxy` begins.
    #[doc(hidden)]
    pub const PROXY_DIRECTORY: &str = "flux-proxy-";

    /// The address in `FLUX_URI`, if that is set.
    pub fn from_env() -> Result<Option<Uri>, Error> {
        let text = env::var_os("FLUX_URI").filter(|text| !text.is_empty());
        text.map(|text| {
            text.to_string_lossy()
                .parse()
                .map_err(|error: Error| error.context("FLUX_URI"))
        })
        .transpose()
    }

    /// The address of the system instance.
    pub fn system() -> Uri {
        Uri::Local(SYSTEM_SOCKET.into())
    }

    /// The socket, on whichever host it is.
    pub fn path(&self) -> &Path {
        match self {
            Uri::Local(path) | Uri::Ssh { path, .. } => path,
        }
    }

    /// Whether it is the socket of a `flux proxy`, which is never made a second time.
    pub(crate) fn is_proxy(&self) -> bool {
        let directory = self.path().parent().and_then(Path::file_name);
        directory.is_some_and(|name| name.to_string_lossy().starts_with(Uri::PROXY_DIRECTORY))
    }

    /// The same socket, taken to be on this host.
    pub fn to_local(&self) -> Uri {
        Uri::Local(self.path().into())
    }

    /// The address that other hosts use.
    pub fn to_remote(&self) -> Uri {
        match self {
            Uri::Local(path) => Uri::Ssh {
                host: hostname(),
                port: None,
                path: path.clone(),
            },
            remote => remote.clone(),
        }
    }

    /// The shortest way there: the socket itself if it is on this host or `FLUX_URI_RESOLVE_LOCAL` is set.
    pub fn nearest(&self) -> Uri {
        let here = matches!(self, Uri::Ssh { host, port: None, .. } if *host == hostname());
        if here || env::var_os("FLUX_URI_RESOLVE_LOCAL").is_some() {
            self.to_local()
        } else {
            self.clone()
        }
    }

    /// Opens a byte stream to the broker, with the process that carries it if there is one.
    pub(crate) fn open(&self) -> Result<(UnixStream, Option<Child>), Error> {
        let Some(mut ssh) = self.carrier()? else {
            return Ok((UnixStream::connect(self.path())?, None));
        };
        let (ours, theirs) = UnixStream::pair()?;
        ssh.stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs));
        let child = ssh
            .spawn()
            .map_err(|error| Error::from(error).context(ssh.get_program().display()))?;
        Ok((ours, Some(child)))
    }

    /// Internal: the command whose standard input and output lead to the broker, if that is on another host.
    #[doc(hidden)]
    pub fn carrier(&self) -> Result<Option<Command>, Error> {
        let Uri::Ssh { host, port, path } = self else {
            return Ok(None);
        };
        let mut ssh = Command::new(env::var_os("FLUX_SSH").unwrap_or_else(|| "ssh".into()));
        ssh.args(port.iter().flat_map(|port| ["-p".to_owned(), port.to_string()]))
            .arg(host);
        // ssh hands its arguments to a shell on the other host.
        let quote = |path: &Path| {
            shlex::try_quote(&path.to_string_lossy())
                .map(String::from)
                .map_err(Error::invalid)
        };
        let flux = env::var_os("FLUX_SSH_RCMD")
            .map(PathBuf::from)
            .or_else(find_flux)
            .unwrap_or_else(|| "flux".into());
        ssh.args([quote(&flux)?, "relay".into(), quote(path)?]);
        Ok(Some(ssh))
    }
}

/// Hosts of a cluster share their software, but a remote shell often lacks the user's `PATH`.
pub(crate) fn find_flux() -> Option<PathBuf> {
    let in_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|bin| bin.join("flux"))
        .collect::<Vec<_>>();
    let mut candidates = env::current_exe()
        .into_iter()
        .filter(|exe| exe.ends_with("flux"))
        .chain(in_path);
    candidates.find(|flux| flux.is_absolute() && flux.is_file())
}

impl FromStr for Uri {
    type Err = Error;

    fn from_str(text: &str) -> Result<Uri, Error> {
        let parse = || {
            // A job can name any address as its own, and another user may print it or connect to it.
            if text.contains(ferroflux_format::text::is_unsafe) {
                return None;
            }
            if let Some(path) = text.strip_prefix("local://") {
                return (!path.is_empty()).then(|| Uri::Local(path.into()));
            }
            let rest = text.strip_prefix("ssh://")?;
            let (authority, path) = rest.split_at(rest.find('/')?);
            let (host, port) = match authority.rsplit_once(':') {
                Some((host, port)) => (host, Some(port.parse().ok()?)),
                None => (authority, None),
            };
            // ssh would take a leading dash for an option, and may put the host and the user into a shell command.
            let is_word = |word: &str| !word.is_empty() && !word.starts_with('-');
            let is_plain = |letter: char| letter.is_alphanumeric() || "-_.@:[]%+".contains(letter);
            (host.split('@').all(is_word) && host.chars().all(is_plain)).then(|| Uri::Ssh {
                host: host.into(),
                port,
                path: path.into(),
            })
        };
        parse().ok_or_else(|| Error::invalid(format_args!("expected local://PATH or ssh://HOST/PATH, found {text:?}")))
    }
}

impl fmt::Display for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Uri::Local(path) => write!(f, "local://{}", path.display()),
            Uri::Ssh { host, port: None, path } => write!(f, "ssh://{host}{}", path.display()),
            Uri::Ssh {
                host,
                port: Some(port),
                path,
            } => write!(f, "ssh://{host}:{port}{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_and_written_alike() {
        for text in [
            "local:///tmp/a b/local-0",
            "ssh://n1/tmp/local-0",
            "ssh://me@n1:2222/tmp/local-0",
        ] {
            assert_eq!(text.parse::<Uri>().unwrap().to_string(), text);
        }
        for text in [
            "",
            "local://",
            "ssh://n1",
            "ssh:///tmp/x",
            "ssh://n1:port/x",
            "ssh://-oProxyCommand=x/y",
            "/x",
        ] {
            assert!(text.parse::<Uri>().is_err(), "{text}");
        }
    }
}
