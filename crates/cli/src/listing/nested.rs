// SPDX-License-Identifier: MPL-2.0
//! Looking inside the jobs that are instances: their counts, their resources and their own jobs.

use std::sync::Mutex;
use std::thread;

use ferroflux_client::{Client, Error, Uri};
use ferroflux_job::State;
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::job_list::{JobFilter, JobInfo, JobStats, Wanted};
use ferroflux_wire::proto::resource::{SchedStatus, SchedStatusGet};

use super::row::JobRow;
use crate::control::targets::myself;

/// How many instances are visited at a time, unless the user says otherwise.
pub const DEFAULT_THREADS: usize = 16;

/// The details that were fetched from an instance.
#[derive(Default)]
pub struct Instance {
    pub stats: Option<JobStats>,
    resources: Option<SchedStatus>,
    pub jobs: Option<Vec<JobRow>>,
    /// Whether it has more jobs than were wanted.
    pub truncated: bool,
}

/// How large a set of resources is.
#[derive(Clone, Copy)]
pub struct ResourceCounts {
    nodes: usize,
    pub cores: usize,
    pub gpus: usize,
}

impl ResourceCounts {
    fn of(set: &ResourceSet) -> ResourceCounts {
        ResourceCounts {
            nodes: set.node_count(),
            cores: set.core_count(),
            gpus: set.gpu_count(),
        }
    }
}

/// One figure of an instance's resources, such as `free.ncores`.
pub struct ResourceField {
    heading: &'static str,
    part: fn(&SchedStatus) -> ResourceCounts,
    unit: fn(ResourceCounts) -> usize,
}

impl ResourceField {
    pub fn named(name: &str) -> Option<ResourceField> {
        let (part, unit) = name.split_once('.')?;
        let (unit_heading, unit): (_, fn(ResourceCounts) -> usize) = match unit {
            "nnodes" => ("NODES", |size| size.nodes),
            "ncores" => ("CORES", |size| size.cores),
            "ngpus" => ("GPUS", |size| size.gpus),
            _ => return None,
        };
        let (heading, part): (_, fn(&SchedStatus) -> ResourceCounts) = match part {
            "all" => (unit_heading, |it| ResourceCounts::of(&it.all)),
            "up" => ("UP", |it| ResourceCounts::of(&it.all.difference(&it.down))),
            "down" => ("DOWN", |it| ResourceCounts::of(&it.down)),
            "allocated" => ("USED", |it| ResourceCounts::of(&it.allocated)),
            "free" => ("FREE", |it| {
                ResourceCounts::of(&it.all.difference(&it.down).difference(&it.allocated))
            }),
            _ => return None,
        };
        Some(ResourceField { heading, part, unit })
    }

    pub fn heading(&self) -> &'static str {
        self.heading
    }
}

impl Instance {
    pub fn summary(&self) -> Option<String> {
        let all = self.stats.as_ref()?.all;
        Some(format!(
            "PD:{} R:{} CD:{} F:{}",
            all.pending(),
            all.running(),
            all.successful,
            all.unsuccessful()
        ))
    }

    pub fn job_count(&self) -> Option<u64> {
        Some(self.stats.as_ref()?.all.job_states.total)
    }

    /// The fraction of its jobs that are inactive, if it has any jobs.
    pub fn progress(&self) -> Option<f64> {
        let states = self.stats.as_ref()?.all.job_states;
        (states.total > 0).then(|| states.inactive as f64 / states.total as f64)
    }

    /// The fraction of a kind of resource that is allocated, if it has that kind.
    pub fn utilization(&self, unit: fn(ResourceCounts) -> usize) -> Option<f64> {
        let resources = self.resources.as_ref()?;
        let all = unit(ResourceCounts::of(&resources.all));
        (all > 0).then(|| unit(ResourceCounts::of(&resources.allocated)) as f64 / all as f64)
    }

    pub fn amount(&self, share: ResourceField) -> Option<usize> {
        self.resources.as_ref().map(share.part).map(share.unit)
    }
}

/// The details to fetch from each instance.
#[derive(Clone, Default)]
pub struct ListingQuery {
    pub filter: JobFilter,
    pub reasons: bool,
    pub stats: bool,
    pub resources: bool,
    /// How many levels of instances have their jobs listed.
    pub levels: usize,
    /// Whether to try the instances of other users, who choose the address and usually refuse the connection.
    pub all_users: bool,
    pub threads: usize,
    /// The instances on the way down. A job may name any address, even one of these.
    ancestors: Vec<Uri>,
}

impl ListingQuery {
    /// A query for the details that these fields of a format need. It does not list the jobs inside instances.
    pub fn for_fields<'a>(filter: JobFilter, fields: impl IntoIterator<Item = &'a str>) -> ListingQuery {
        let mut query = ListingQuery {
            filter,
            threads: DEFAULT_THREADS,
            ..ListingQuery::default()
        };
        for field in fields {
            match field.strip_prefix("instance.") {
                Some("stats" | "stats.total" | "progress") => query.stats = true,
                Some(_) => query.resources = true,
                None => query.reasons |= super::columns::shows_reasons(field),
            }
        }
        query
    }

    /// The jobs of `flux` that pass the filter, and whether there are more.
    pub fn list(&self, flux: &mut Client) -> Result<(Vec<JobRow>, bool), Error> {
        let limit = Some(self.filter.max_entries).filter(|&limit| limit > 0);
        let filter = JobFilter {
            max_entries: limit.map_or(0, |limit| limit.saturating_add(1)),
            ..self.filter.clone()
        };
        let mut jobs = flux.fetch_jobs(Wanted::Filter(filter), self.reasons)?;
        let found = jobs.len();
        jobs.truncate(limit.unwrap_or(found));
        let truncated = jobs.len() < found;
        Ok((self.visit_instances(jobs), truncated))
    }

    /// Fetches the details of `flux` itself, except its jobs.
    pub fn describe(&self, flux: &mut Client) -> Result<Instance, Error> {
        let stats = self.stats.then(|| flux.job_stats()).transpose()?;
        let resources = self.resources.then(|| flux.call(&SchedStatusGet)).transpose()?;
        Ok(Instance {
            stats,
            resources,
            ..Instance::default()
        })
    }

    /// Visits those of `jobs` that are instances. One that can't be reached, as when it has just ended, is left as a
    /// plain job.
    pub fn visit_instances(&self, jobs: Vec<JobInfo>) -> Vec<JobRow> {
        let mut rows: Vec<_> = jobs.into_iter().map(JobRow::from).collect();
        if !self.stats && !self.resources && self.levels == 0 {
            return rows;
        }
        let may_enter = |row: &JobRow| row.job.state == State::Run && (self.all_users || row.job.userid == myself());
        let instances = rows
            .iter_mut()
            .filter(|row| may_enter(row))
            .filter_map(|row| Some((row.uri()?.nearest(), row)));
        let instances: Vec<_> = instances.filter(|(uri, _)| !self.ancestors.contains(uri)).collect();
        let workers = self.threads.min(instances.len());
        let queue = Mutex::new(instances);
        let next = || queue.lock().ok()?.pop();
        thread::scope(|scope| {
            for _ in 0..workers {
                scope.spawn(|| {
                    while let Some((uri, row)) = next() {
                        row.instance = self.visit(uri, self.threads / workers).ok().map(Box::new);
                    }
                });
            }
        });
        drop(queue);
        rows
    }

    fn visit(&self, uri: Uri, threads: usize) -> Result<Instance, Error> {
        let mut flux = Client::connect_to(&uri)?;
        let mut instance = self.describe(&mut flux)?;
        if let Some(levels) = self.levels.checked_sub(1) {
            let mut deeper = ListingQuery {
                levels,
                threads,
                ..self.clone()
            };
            deeper.ancestors.push(uri);
            let (jobs, truncated) = deeper.list(&mut flux)?;
            instance.jobs = Some(jobs);
            instance.truncated = truncated;
        }
        Ok(instance)
    }
}
