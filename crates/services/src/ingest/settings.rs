// SPDX-License-Identifier: MPL-2.0
//! The `[ingest]` table, and the site's other settings that bear on a submission.

use ferroflux_jobspec::policy::{Policies, Size};
use ferroflux_jobspec::{Jobspec, shell_options};
use ferroflux_service::Config;
use ferroflux_wire::Error;
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct IngestTable {
    validator: ValidatorTable,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct ValidatorTable {
    disable: bool,
    plugins: Vec<Validator>,
    require_instance: InstanceThreshold,
}

impl Default for ValidatorTable {
    fn default() -> ValidatorTable {
        let plugins = vec![Validator::Jobspec, Validator::Feasibility];
        ValidatorTable {
            disable: false,
            plugins,
            require_instance: InstanceThreshold::default(),
        }
    }
}

/// A check that a site can choose. The rules of RFC 14 hold whatever it chooses.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Validator {
    /// The shell options are those of the built-in shell.
    Jobspec,
    /// The scheduler could meet the request.
    Feasibility,
    /// The job is an instance, unless it is small.
    RequireInstance,
}

/// The size from which a job must be an instance. With neither number, every job must.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct InstanceThreshold {
    minnodes: u64,
    mincores: u64,
}

impl InstanceThreshold {
    /// The threshold of a configuration, if it has the validator `require-instance`.
    pub fn configured(config: &Config) -> Option<InstanceThreshold> {
        let IngestTable { validator } = config.table("ingest").ok()?;
        let is_chosen = !validator.disable && validator.plugins.contains(&Validator::RequireInstance);
        is_chosen.then_some(validator.require_instance)
    }

    /// A range of counts is taken at its maximum, since the job may be given that.
    pub fn check(self, jobspec: &Jobspec) -> Result<(), Error> {
        let is_instance = jobspec.tasks.iter().all(|task| match &task.command[..] {
            [program, verb, ..] => {
                program.as_str().rsplit('/').next() == Some("flux") && matches!(verb.as_str(), "broker" | "start")
            }
            _ => false,
        });
        let Size { nodes, cores, .. } = Size::most_named(&jobspec.resources);
        let jobs = match self {
            _ if is_instance => return Ok(()),
            InstanceThreshold {
                minnodes: 0,
                mincores: 0,
            } => "jobs".to_owned(),
            _ if (1..=nodes).contains(&self.minnodes) => format!("jobs of {} nodes or more", self.minnodes),
            _ if (1..=cores).contains(&self.mincores) => format!("jobs of {} cores or more", self.mincores),
            _ => return Ok(()),
        };
        Err(Error::invalid(format_args!(
            "this instance takes {jobs} only from flux batch or flux alloc"
        )))
    }
}

/// The settings that apply to submissions.
pub struct IngestSettings {
    policies: Policies,
    validators: Vec<Validator>,
    threshold: InstanceThreshold,
    /// The site runs a job shell of its own, whose options we cannot judge.
    has_own_shell: bool,
    /// Whether a job of a user other than the owner could run, if only as a mock.
    pub runs_guests_jobs: bool,
}

impl IngestSettings {
    pub fn new(config: &Config) -> Result<IngestSettings, Error> {
        let IngestTable { validator } = config.table("ingest")?;
        Ok(IngestSettings {
            policies: crate::job_manager::policies(config)?,
            validators: if validator.disable {
                Vec::new()
            } else {
                validator.plugins
            },
            threshold: validator.require_instance,
            has_own_shell: config.get("exec.job-shell").is_some(),
            runs_guests_jobs: config.get("exec.imp").is_some()
                || config.get("exec.testexec.allow-guests") == Some(&true.into()),
        })
    }

    /// Gives a job its queue's defaults and requirements (RFC 33), and tells whether that changed it.
    pub fn apply_defaults(&self, jobspec: &mut Jobspec) -> Result<bool, Error> {
        self.policies
            .apply_defaults(&mut jobspec.attributes.system)
            .map_err(Error::invalid)
    }

    /// Runs the chosen checks that need no other service.
    pub fn validate(&self, jobspec: &Jobspec) -> Result<(), Error> {
        for validator in &self.validators {
            match validator {
                Validator::Jobspec if !self.has_own_shell => shell_options::check(jobspec).map_err(Error::invalid)?,
                Validator::RequireInstance => self.threshold.check(jobspec)?,
                Validator::Jobspec | Validator::Feasibility => {}
            }
        }
        Ok(())
    }

    /// Whether the scheduler is asked about each job.
    pub fn checks_feasibility(&self) -> bool {
        self.validators.contains(&Validator::Feasibility)
    }
}
