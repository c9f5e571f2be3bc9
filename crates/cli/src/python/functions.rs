// SPDX-License-Identifier: MPL-2.0
//! The functions that the Python package calls. No function keeps anything from one call to the next.

use anyhow::{Result, ensure};
use ferroflux_client::job::{OutputDecoder, OutputItem};
use ferroflux_client::{Client, Signer};
use ferroflux_format::{Hostlist, Idset, JobId, UserId, duration, size};
use ferroflux_jobspec::{ByteString, Dependency, JobRequest, Jobspec};
use ferroflux_resource::ResourceSet;
use ferroflux_service::Config;
use serde::Deserialize;
use serde_json::{Value, json};

use super::campaign::{RerunRequest, SweepRequest};

/// The most output that is gathered into one answer.
const MAX_OUTPUT_BYTES: u64 = 1 << 30;

/// The first and the last id of each range of an idset.
type Ranges = Vec<(u32, u32)>;

/// A function, and its argument.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HelperCall {
    ParseJobId(String),
    FormatJobId(JobId, String),
    ParseDuration(String),
    ParseIdset(String),
    FormatIdset(Ranges),
    IdsetUnion(Ranges, Ranges),
    IdsetIntersection(Ranges, Ranges),
    IdsetDifference(Ranges, Ranges),
    ParseHostlist(String),
    FormatHostlist(Vec<String>),
    SortHostlist(Vec<String>),
    SummarizeResources(Box<ResourceSet>),
    ResourcesUnion(Box<[ResourceSet; 2]>),
    ResourcesIntersection(Box<[ResourceSet; 2]>),
    ResourcesDifference(Box<[ResourceSet; 2]>),
    ParseSize(String),
    BuildJobspec(Box<JobRequest>),
    CheckJobspec(Value),
    ParseJobspec(ByteString),
    ParseDependency(String),
    ReadConfig(String),
    ReadJobKey { uri: String, id: JobId, key: String },
    ReadOutput(Vec<Value>),
    SignJob { jobspec: String, owner: UserId },
    SubmitSweep(Box<SweepRequest>),
    Rerun(Box<RerunRequest>),
}

impl HelperCall {
    pub fn answer(self) -> Result<Value> {
        Ok(match self {
            HelperCall::ParseJobId(text) => json!(text.parse::<JobId>()?),
            HelperCall::FormatJobId(id, encoding) => json!(id.encode(encoding.parse()?)),
            // JSON has null for infinity.
            HelperCall::ParseDuration(text) => json!(duration::parse(&text)?),
            HelperCall::ParseIdset(text) => ranges(&text.parse()?),
            HelperCall::FormatIdset(ids) => json!(idset(ids).to_string()),
            HelperCall::IdsetUnion(left, right) => ranges(&idset(left).union(&idset(right))),
            HelperCall::IdsetIntersection(left, right) => ranges(&idset(left).intersection(&idset(right))),
            HelperCall::IdsetDifference(left, right) => ranges(&idset(left).difference(&idset(right))),
            HelperCall::ParseHostlist(text) => text.parse::<Hostlist>()?.iter().collect(),
            HelperCall::FormatHostlist(names) => json!(Hostlist::from_iter(names).to_string()),
            HelperCall::SortHostlist(names) => Hostlist::from_iter(names).sorted().iter().collect(),
            HelperCall::SummarizeResources(set) => json!({
                "nnodes": set.node_count(),
                "ncores": set.core_count(),
                "ngpus": set.gpu_count(),
                "ranks": set.ranks().to_string(),
                "nodelist": set.hosts().to_string(),
                "rlist": set.to_string(),
            }),
            HelperCall::ResourcesUnion(sets) => serde_json::to_value(sets[0].union(&sets[1])?)?,
            HelperCall::ResourcesIntersection(sets) => serde_json::to_value(sets[0].intersection(&sets[1]))?,
            HelperCall::ResourcesDifference(sets) => serde_json::to_value(sets[0].difference(&sets[1]))?,
            HelperCall::ParseSize(text) => json!(size::parse(&text)?),
            HelperCall::BuildJobspec(request) => serde_json::to_value(request.build()?)?,
            HelperCall::CheckJobspec(document) => json!(Jobspec::from_value(&document)?.version),
            HelperCall::ParseJobspec(text) => {
                let document = Jobspec::parse_document(&text.to_bytes())?;
                Jobspec::from_value(&document)?;
                document
            }
            HelperCall::ParseDependency(text) => json!(text.parse::<Dependency>()?.split_list()),
            HelperCall::SubmitSweep(request) => json!(request.submit()?),
            HelperCall::Rerun(request) => json!(request.submit()?),
            HelperCall::ReadConfig(option) => Config::from_option(&option)?.to_json(),
            HelperCall::ReadJobKey { uri, id, key } => {
                json!(String::from_utf8_lossy(
                    &Client::connect_to(&uri.parse()?)?.job_key(id, &key)?
                ))
            }
            HelperCall::ReadOutput(events) => read_output(&events)?,
            HelperCall::SignJob { jobspec, owner } => json!(Signer::for_owner(owner)?.sign(jobspec.as_bytes())?),
        })
    }
}

fn idset(ranges: Ranges) -> Idset {
    ranges.into_iter().map(|(first, last)| first..=last).collect()
}

fn ranges(ids: &Idset) -> Value {
    ids.ranges().map(|range| json!([range.start(), range.end()])).collect()
}

/// The standard output, the standard error and the shell's messages in the events of an output log.
fn read_output(events: &[Value]) -> Result<Value> {
    let (mut decoder, mut total) = (OutputDecoder::default(), 0_u64);
    let [mut stdout, mut stderr, mut log] = [const { Vec::new() }; 3];
    for event in events {
        match decoder.read(&serde_json::to_vec(event)?)? {
            Some(OutputItem::Data(data, times)) => {
                total = total.saturating_add(times.saturating_mul(data.bytes.len() as u64));
                ensure!(
                    total <= MAX_OUTPUT_BYTES,
                    "the output is over 1 GiB: follow it with event_watch"
                );
                let stream = if data.is_stderr { &mut stderr } else { &mut stdout };
                for _ in 0..times {
                    stream.extend_from_slice(&data.bytes);
                }
            }
            Some(OutputItem::Log(line) | OutputItem::Redirect(line)) => log.extend((line + "\n").bytes()),
            Some(OutputItem::Requeued(_)) | None => {}
        }
    }
    Ok([stdout, stderr, log]
        .iter()
        .map(|bytes| json!(String::from_utf8_lossy(bytes)))
        .collect())
}
