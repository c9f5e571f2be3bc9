// SPDX-License-Identifier: MPL-2.0
//! Decides which jobs do the same work, so that `--resume` submits only one of them.
//!
//! Taking two different jobs for the same would lose work, while the opposite only repeats some. So everything that
//! tells a job what to do counts. Its limits, size, dependencies and inherited environment do not, since those change
//! from one allocation to the next.
//!
//! Fingerprints are stored. If the way in which they are computed changes, completed jobs run again.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{ByteString, Environment, Jobspec, Task};

/// The key below `attributes.system.job` that [`Jobspec::note_explicit_variables`] sets.
const VARIABLES_LABEL: &str = "env-digest";

/// 128 bits of a hash of the work that a job does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Fingerprint(u64, u64);

impl Fingerprint {
    /// The fingerprint of a job that is no copy.
    pub fn of(jobspec: &Jobspec) -> Fingerprint {
        let system = &jobspec.attributes.system;
        let commands: Vec<_> = jobspec.tasks.iter().map(command_of).collect();
        let stdin = system.shell.options.get("input").map(|input| &input["stdin"]["path"]);
        Fingerprint::hash(&(
            commands,
            &system.cwd,
            jobspec.name(),
            system.job.other.get("input"),
            system.job.other.get(VARIABLES_LABEL),
            system.shell.options.get("env-expand"),
            stdin,
            &system.files,
        ))
    }

    /// The fingerprint of the copy with this number, if the job is a copy.
    pub fn with_copy(self, cc: Option<u32>) -> Fingerprint {
        cc.map_or(self, |cc| Fingerprint::hash(&(self, cc)))
    }

    fn hash(value: &impl Serialize) -> Fingerprint {
        let digest = Sha256::digest(serde_json::to_vec(value).expect("a jobspec's keys are all strings"));
        let (words, _) = digest.as_slice().as_chunks();
        Fingerprint(u64::from_be_bytes(words[0]), u64::from_be_bytes(words[1]))
    }
}

/// A task's command. That of a batch job lacks its first word, which depends on where `flux` is installed.
fn command_of(task: &Task) -> &[ByteString] {
    &task.command[usize::from(task.is_broker())..]
}

impl Jobspec {
    /// Makes the variables that the user has set for this job a part of its [`Fingerprint`]. The environment itself
    /// does not tell them from inherited ones. Only a hash is recorded, since values may be secret.
    pub fn note_explicit_variables(&mut self, variables: &Environment) {
        if !variables.is_empty() {
            let Fingerprint(high, low) = Fingerprint::hash(variables);
            let labels = &mut self.attributes.system.job.other;
            labels.insert(VARIABLES_LABEL.into(), format!("{high:016x}{low:016x}").into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Dependency, JobRequest, JobSize, NestedInstance, Slots};

    fn fingerprint(change: impl FnOnce(&mut JobRequest)) -> Fingerprint {
        let mut request = JobRequest::new(["sim", "a b"]);
        change(&mut request);
        Fingerprint::of(&request.build().unwrap())
    }

    fn batch(flux: &str, script: &str) -> Fingerprint {
        fingerprint(|request| {
            request.name = Some("study".into());
            request.instance = Some(NestedInstance {
                flux: Some(flux.into()),
                script: Some(script.into()),
                ..NestedInstance::default()
            });
        })
    }

    #[test]
    fn whatever_tells_a_job_what_to_do_counts() {
        let plain = fingerprint(|_| {});
        let mut with_variable = JobRequest::new(["sim", "a b"]).build().unwrap();
        with_variable.note_explicit_variables(&[("A".into(), "1".into())].into_iter().collect());
        let all = [
            plain,
            plain.with_copy(Some(0)),
            plain.with_copy(Some(1)),
            Fingerprint::of(&with_variable),
            fingerprint(|request| request.command = vec!["sim".into(), "a".into(), "b".into()]),
            fingerprint(|request| request.cwd = Some("/a".into())),
            fingerprint(|request| request.name = Some("other".into())),
            fingerprint(|request| request.shell.input = Some("data".into())),
            fingerprint(|request| request.attributes.push(("job.input".into(), "fig".into()))),
            batch("flux", "one"),
            batch("flux", "two"),
        ];
        assert_eq!(std::collections::BTreeSet::from(all).len(), all.len());
    }

    #[test]
    fn limits_sizes_and_surroundings_do_not() {
        let changed = fingerprint(|request| {
            request.duration = 60.0;
            request.queue = Some("long".into());
            request.size = JobSize::Slots(Slots {
                count: 4,
                ..Slots::default()
            });
            request.dependencies.push(Dependency::new("afterok", "7"));
            request.environment = Some([("A".into(), "1".into())].into_iter().collect());
        });
        assert_eq!(changed, fingerprint(|_| {}));
        assert_eq!(batch("flux", "one"), batch("/opt/bin/flux", "one"));
    }

    #[test]
    fn stored_fingerprints_stay_valid() {
        assert_eq!(
            fingerprint(|_| {}),
            Fingerprint(0x057f_da5a_953e_e7ec, 0xe709_f1a3_2f8b_b206)
        );
    }
}
