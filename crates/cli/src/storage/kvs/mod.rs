// SPDX-License-Identifier: MPL-2.0
//! `flux kvs`, and the options that its commands share.

pub mod change;
pub mod eventlog;
pub mod get;
pub mod list;
pub mod namespace;
pub mod version;

use std::io::Write;

use anyhow::{Result, bail};
use ferroflux_client::Client;
use ferroflux_client::kvs::{Blobref, Kvs, TreeObject};
use ferroflux_format::json;

/// The option `--namespace`.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct KvsNamespaceArgs {
    /// The namespace [default: $FLUX_KVS_NAMESPACE, or primary]
    #[arg(short = 'N', long, value_name = "NAME")]
    namespace: Option<String>,
}

impl KvsNamespaceArgs {
    fn open<'a>(&self, flux: &'a mut Client) -> Kvs<'a> {
        open(flux, self.namespace.as_deref())
    }
}

fn open<'a>(flux: &'a mut Client, namespace: Option<&str>) -> Kvs<'a> {
    match namespace {
        Some(name) => flux.kvs_in(name),
        None => flux.kvs(),
    }
}

/// The options `--namespace` and `--at`.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct KvsSourceArgs {
    #[command(flatten)]
    namespace: KvsNamespaceArgs,
    /// Read from a snapshot, as `flux kvs getroot` prints it
    #[arg(short, long, value_name = "TREEOBJ", value_parser = parse_root)]
    at: Option<Blobref>,
}

impl KvsSourceArgs {
    fn open<'a>(&self, flux: &'a mut Client) -> Kvs<'a> {
        self.at.into_iter().fold(self.namespace.open(flux), Kvs::at)
    }
}

/// Reads a `dirref`, or the blobref in one.
fn parse_root(text: &str) -> Result<Blobref> {
    if !text.trim_start().starts_with('{') {
        return Ok(text.trim().parse()?);
    }
    let TreeObject::Dirref(root) = json::parse(text.as_bytes())? else {
        bail!("expected a tree object of type dirref")
    };
    Ok(root)
}

fn write_object(object: &TreeObject, out: &mut impl Write) -> Result<()> {
    Ok(crate::output::safe::write_json(out, object)?)
}

/// The key of an entry of a directory.
pub fn child(directory: &str, name: &str) -> String {
    match directory.trim_end_matches('.') {
        "" => name.to_owned(),
        directory => format!("{directory}.{name}"),
    }
}
