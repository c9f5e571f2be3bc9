// SPDX-License-Identifier: MPL-2.0
//! `flux keygen`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use ferroflux_zmq::{Certificate, KeyPair};

use crate::command::Run;

/// Make the certificate that the brokers of a configured instance share
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux keygen /etc/flux/curve.cert")]
pub struct Keygen {
    /// The certificate's name [default: this host's]
    #[arg(short, long)]
    name: Option<String>,
    /// Notes to keep in it
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',')]
    meta: Vec<String>,
    /// A new file, which only its owner will be able to read
    path: PathBuf,
}

impl Run for Keygen {
    fn run(self) -> Result<ExitCode> {
        let mut certificate = Certificate::new(KeyPair::generate()?);
        let host = ferroflux_sys::hostname();
        certificate.set_metadata("name", self.name.as_ref().unwrap_or(&host))?;
        certificate.set_metadata("keygen.hostname", &host)?;
        certificate.set_metadata("keygen.time", &format!("{:.0}", jiff::Timestamp::now()))?;
        for note in &self.meta {
            let (key, value) = note
                .split_once('=')
                .with_context(|| format!("--meta: expected KEY=VALUE, found {note:?}"))?;
            certificate.set_metadata(key, value)?;
        }
        certificate.create(&self.path)?;
        Ok(ExitCode::SUCCESS)
    }
}
