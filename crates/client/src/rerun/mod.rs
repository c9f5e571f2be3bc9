// SPDX-License-Identifier: MPL-2.0
//! Submitting again the jobs that did not complete, and those that failed only for want of them.
//!
//! Each new job replaces an old one. The instance lets a job be replaced only once, so two reruns that race submit it
//! once.

mod old_job;
mod order;
mod plan;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ferroflux_format::{ArrayId, JobId, JobSelector};
use ferroflux_job::{ArrayBounds, Urgency};
use ferroflux_jobspec::{Dependency, Environment, Jobspec};
use ferroflux_wire::proto::job_manager::{ArrayTarget, Placement};
use ferroflux_wire::{Errno, Error};

use self::old_job::{OldJob, WINDOW, read_key};
use self::order::Awaited;
use crate::{Client, SubmitAnswer, SubmitOptions, Submitter};

/// The one variable in which the copies of a job differ.
const COPY_VARIABLE: &str = "FLUX_JOB_CC";

/// A job that is about to be submitted again.
#[derive(Debug)]
pub struct RerunJob {
    /// Its jobspec, with the environment.
    pub jobspec: Jobspec,
    /// Its urgency and flags.
    pub options: SubmitOptions,
    /// The number of its copy.
    pub cc: Option<u32>,
}

/// What became of one job.
#[derive(Clone, Debug)]
pub struct RerunAnswer {
    /// The job that was to be run again.
    pub old: JobId,
    /// The job in its place, or why there is none.
    pub new: Result<JobId, Error>,
}

/// The jobs of one rerun. [`Rerun::plan`] chooses them, and [`Rerun::submit`] submits them.
pub struct Rerun {
    /// The jobs that the caller has named, and then their dependents.
    jobs: Vec<OldJob>,
    /// The number of the former.
    named: usize,
    /// Positions in `jobs`. The jobs of a stage depend only on those of earlier stages.
    stages: Vec<Vec<usize>>,
    /// For jobs that have been replaced, before this rerun or by it, the job in their place.
    replacements: BTreeMap<JobId, JobId>,
    answers: Vec<RerunAnswer>,
}

impl Rerun {
    /// How many of the jobs that were named will be submitted again.
    pub fn named_count(&self) -> usize {
        self.named
    }

    /// The array of the named jobs, if they are all in one.
    pub fn array(&self) -> Option<ArrayId> {
        let named = &self.jobs[..self.named];
        let array = named.first()?.array();
        array.filter(|_| named.iter().all(|job| job.array() == array))
    }

    /// Submits the jobs. `change` may alter each job that was named, and their arrays get `bounds`. Dependents stay as
    /// they were, apart from their dependencies.
    ///
    /// After an error, [`Rerun::into_answers`] still has the jobs that were submitted.
    pub fn submit<E: From<Error>>(
        &mut self,
        flux: &mut Client,
        bounds: ArrayBounds,
        mut change: impl FnMut(&mut RerunJob) -> Result<(), E>,
    ) -> Result<(), E> {
        if bounds != ArrayBounds::default() && self.jobs[..self.named].iter().any(|job| job.array().is_none()) {
            return Err(Error::invalid("max-running and max-fails bound an array, and a job is in none").into());
        }
        let is_guest = !flux.signer()?.is_owner();
        let ids: HashSet<_> = self.jobs.iter().map(|job| job.id).collect();
        let mut submitter = Submitter::default();
        for mut stage in std::mem::take(&mut self.stages) {
            stage.sort_by_key(|&position| self.jobs[position].array());
            let groups = stage.chunk_by(|&a, &b| self.jobs[a].array() == self.jobs[b].array());
            for group in groups.collect::<Vec<_>>() {
                if let Some(array) = self.jobs[group[0]].array() {
                    let bounds = if group[0] < self.named {
                        bounds
                    } else {
                        ArrayBounds::default()
                    };
                    submitter.open_array(flux, ArrayTarget::Rerun(array), bounds)?;
                }
                let (mut sent, mut environment) = (Vec::new(), Arc::default());
                let added = self.each_job(flux, group, &ids, &mut change, |flux, old, mut job| {
                    if is_guest {
                        // The instance owner may have raised it above what a guest can ask for.
                        job.options.urgency = job.options.urgency.min(Urgency::DEFAULT);
                    }
                    submitter.place_next(Placement {
                        cc: job.cc,
                        replaces: Some(old),
                        ..Placement::default()
                    });
                    share_environment(&mut job.jobspec, &mut environment);
                    submitter.add(flux, job.jobspec, &environment, job.options);
                    sent.push(old);
                    Ok(())
                });
                let closed = submitter.close_array(flux);
                let recorded = self.record(flux, &sent, submitter.take_answers());
                added?;
                recorded?;
                closed?;
            }
        }
        Ok(())
    }

    /// Gives `show` each job as [`Rerun::submit`] would make it, but for the new ids in its dependencies.
    pub fn preview<E: From<Error>>(
        &mut self,
        flux: &mut Client,
        mut change: impl FnMut(&mut RerunJob) -> Result<(), E>,
        mut show: impl FnMut(RerunJob) -> Result<(), E>,
    ) -> Result<(), E> {
        let ids: HashSet<_> = self.jobs.iter().map(|job| job.id).collect();
        let positions = self.stages.concat();
        self.each_job(flux, &positions, &ids, &mut change, |_, _, job| show(job))
    }

    /// An answer for each job, except those that another command has replaced meanwhile.
    pub fn into_answers(self) -> Vec<RerunAnswer> {
        self.answers
    }

    fn latest(&self, mut id: JobId) -> JobId {
        while let Some(&successor) = self.replacements.get(&id) {
            id = successor;
        }
        id
    }

    /// Makes the new job for each of `positions`. `ids` are the old jobs of the whole rerun.
    fn each_job<E: From<Error>>(
        &mut self,
        flux: &mut Client,
        positions: &[usize],
        ids: &HashSet<JobId>,
        change: &mut impl FnMut(&mut RerunJob) -> Result<(), E>,
        mut take: impl FnMut(&mut Client, JobId, RerunJob) -> Result<(), E>,
    ) -> Result<(), E> {
        for positions in positions.chunks(WINDOW) {
            let window: Vec<_> = positions.iter().map(|&position| self.jobs[position].id).collect();
            for (&position, envelope) in positions.iter().zip(read_key(flux, &window, "J")?) {
                let old = &self.jobs[position];
                let mut jobspec = match envelope.and_then(|envelope| old.jobspec(&envelope)) {
                    Ok(jobspec) => jobspec,
                    Err(error) => {
                        self.answers.push(RerunAnswer {
                            old: old.id,
                            new: Err(error),
                        });
                        continue;
                    }
                };
                let dependencies = &mut jobspec.attributes.system.dependencies;
                *dependencies = self.rewrite(dependencies, old, ids);
                let mut job = RerunJob {
                    jobspec,
                    options: old.options,
                    cc: old.element.and_then(|element| element.cc),
                };
                if position < self.named {
                    change(&mut job)?;
                }
                take(flux, old.id, job)?;
            }
        }
        Ok(())
    }

    /// The dependencies of the job that replaces `old`. They name the jobs that have replaced their targets.
    ///
    /// One that was met is dropped, since its target may be purged by now, unless that target runs again too.
    fn rewrite(&self, dependencies: &[Dependency], old: &OldJob, ids: &HashSet<JobId>) -> Vec<Dependency> {
        let met = old.dependencies.iter().filter(|(_, was_met)| *was_met);
        let met: HashSet<_> = met.map(|&(awaited, _)| awaited).collect();
        let runs_again = |id: JobId| ids.contains(&id) || self.replacements.get(&id).is_some_and(|id| ids.contains(id));
        let mut rewritten = Vec::new();
        for mut dependency in dependencies.iter().flat_map(Dependency::split_list) {
            let selector = dependency.value.parse::<JobSelector>().ok();
            // `aftercorr` names an array by any of its jobs, and each copy has its own counterpart there.
            let is_aftercorr = dependency.scheme == "aftercorr";
            match selector.filter(|_| dependency.scheme.starts_with("after")) {
                Some(JobSelector::Job(id)) if met.contains(&Awaited::Job(id)) && !runs_again(id) => {
                    if is_aftercorr {
                        rewritten.push(dependency);
                    }
                    continue;
                }
                Some(JobSelector::Job(id)) => dependency.value = self.latest(id).to_string(),
                Some(JobSelector::ArrayOf(id)) => dependency.value = ArrayId(self.latest(id)).to_string(),
                None => {}
            }
            rewritten.push(dependency);
        }
        rewritten
    }

    /// Notes the answers for the replacements of `sent`. The failure of a whole batch is an error.
    fn record(&mut self, flux: &mut Client, sent: &[JobId], answers: Vec<SubmitAnswer>) -> Result<(), Error> {
        let (mut overtaken, mut result) = (Vec::new(), Ok(()));
        for (&old, answer) in sent.iter().zip(answers) {
            match answer {
                SubmitAnswer::Accepted(new) => {
                    self.replacements.insert(old, new);
                    self.answers.push(RerunAnswer { old, new: Ok(new) });
                }
                SubmitAnswer::Refused(error) if error.errno == Errno::EALREADY => overtaken.push(old),
                SubmitAnswer::Refused(error) => self.answers.push(RerunAnswer { old, new: Err(error) }),
                SubmitAnswer::Failed(error) => result = Err(error),
            }
        }
        result?;
        self.replacements.extend(flux.replacements(&overtaken)?);
        Ok(())
    }
}

/// Moves a job's environment to `shared`, unless that has the same already. The copy's number stays in the jobspec.
fn share_environment(jobspec: &mut Jobspec, shared: &mut Arc<Environment>) {
    let own = jobspec.attributes.system.environment.get_or_insert_default();
    let mut common = std::mem::take(own);
    own.extend(common.remove_entry(COPY_VARIABLE));
    if common != **shared {
        *shared = Arc::new(common);
    }
}
