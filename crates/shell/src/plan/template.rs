// SPDX-License-Identifier: MPL-2.0
//! Templates such as `out-{{id}}-{{task.id}}`, in paths, arguments and variables.
//!
//! A template is expanded once: the value of a tag is never searched for tags. A tag that is not known stays as it is.

use std::borrow::Cow;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ferroflux_format::{JobId, Rank};
use ferroflux_job::AttemptNumber;
use ferroflux_jobspec::ByteString;
use ferroflux_resource::Children;
use memchr::memmem;

/// Whether the expansions of a template differ by job, by node or by task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TagScope {
    Job,
    Node,
    Task,
}

/// The values of the tags on one node.
#[derive(Clone, Copy)]
pub struct Tags<'a> {
    pub job: JobId,
    pub attempt: AttemptNumber,
    /// In the encoding of a jobspec.
    pub name: &'a str,
    pub node_count: usize,
    pub task_count: u32,
    pub node: u32,
    pub host: &'a str,
    pub broker: Rank,
    pub children: &'a Children,
    pub tmpdir: &'a Path,
    pub first_host: Option<&'a str>,
    pub port: Option<u16>,
    /// The task's rank, and its position on the node.
    pub task: (u32, u32),
    pub task_cores: usize,
}

impl Tags<'_> {
    /// Expands a template that is in the encoding of a jobspec.
    pub fn expand<'t>(&self, template: &'t str) -> Cow<'t, [u8]> {
        self.expand_with_scope(template).0
    }

    pub fn scope_of(&self, template: &str) -> TagScope {
        self.expand_with_scope(template).1
    }

    fn expand_with_scope<'t>(&self, template: &'t str) -> (Cow<'t, [u8]>, TagScope) {
        let template = ByteString::decode(template);
        let mut expanded = Vec::new();
        let mut scope = TagScope::Job;
        let mut copied = 0;
        let mut searched = 0;
        while let Some(end) = memmem::find(&template[searched..], b"}}").map(|offset| searched + offset) {
            if let Some(start) = memmem::rfind(&template[searched..end], b"{{").map(|offset| searched + offset)
                && let Some((value, its_scope)) = self.value(&template[start + 2..end])
            {
                expanded.extend_from_slice(&template[copied..start]);
                expanded.extend(value);
                scope = scope.max(its_scope);
                copied = end + 2;
            }
            searched = end + 2;
        }
        if copied == 0 {
            return (template, scope);
        }
        expanded.extend_from_slice(&template[copied..]);
        (expanded.into(), scope)
    }

    fn value(&self, tag: &[u8]) -> Option<(Vec<u8>, TagScope)> {
        let (text, scope) = match str::from_utf8(tag).ok()? {
            "name" => return Some((ByteString::decode(self.name).into_owned(), TagScope::Job)),
            "tmpdir" => return Some((self.tmpdir.as_os_str().as_bytes().to_vec(), TagScope::Node)),
            "lbrace" => ("{".to_owned(), TagScope::Job),
            "id" | "jobid" => (self.job.to_string(), TagScope::Job),
            "attempt" => (self.attempt.to_string(), TagScope::Job),
            "nnodes" => (self.node_count.to_string(), TagScope::Job),
            "size" | "ntasks" => (self.task_count.to_string(), TagScope::Job),
            "first_host" => (self.first_host?.to_owned(), TagScope::Job),
            "port" => (self.port?.to_string(), TagScope::Job),
            "node.id" => (self.node.to_string(), TagScope::Node),
            "node.name" => (self.host.to_owned(), TagScope::Node),
            "node.broker_rank" => (self.broker.to_string(), TagScope::Node),
            "node.cores" => (self.children.cores.to_string(), TagScope::Node),
            "node.gpus" => (self.children.gpus.to_string(), TagScope::Node),
            "node.ncores" => (self.children.cores.len().to_string(), TagScope::Node),
            "node.ngpus" => (self.children.gpus.len().to_string(), TagScope::Node),
            "node.resources" => {
                let Children { cores, gpus } = self.children;
                let (ncores, ngpus) = (cores.len(), gpus.len());
                (
                    format!(r#"{{"ncores":{ncores},"cores":"{cores}","ngpus":{ngpus},"gpus":"{gpus}"}}"#),
                    TagScope::Node,
                )
            }
            "taskid" | "task.id" | "task.rank" => (self.task.0.to_string(), TagScope::Task),
            "task.index" | "task.localid" => (self.task.1.to_string(), TagScope::Task),
            "task.ncores" => (self.task_cores.to_string(), TagScope::Task),
            other => {
                let encoding = other.strip_prefix("id.").or_else(|| other.strip_prefix("jobid."))?;
                (self.job.encode(encoding.parse().ok()?), TagScope::Job)
            }
        };
        Some((text.into_bytes(), scope))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_are_expanded_once_and_unknown_ones_stay() {
        let children = Children {
            cores: "2-3".parse().unwrap(),
            ..Children::default()
        };
        let tags = Tags {
            job: JobId(255),
            attempt: AttemptNumber(3),
            name: "{{id}}",
            node_count: 2,
            task_count: 8,
            node: 1,
            host: "n7",
            broker: Rank(7),
            children: &children,
            tmpdir: Path::new("/t"),
            first_host: Some("n6"),
            port: Some(20001),
            task: (5, 1),
            task_cores: 2,
        };
        for (template, expected, scope) in [
            ("plain {} }} {{", "plain {} }} {{", TagScope::Job),
            ("{{id.dec}}.{{jobid.hex}}/{{size}}", "255.0xff/8", TagScope::Job),
            ("out.{{attempt}}", "out.3", TagScope::Job),
            ("{{first_host}}:{{port}}", "n6:20001", TagScope::Job),
            ("{{task.ncores}}", "2", TagScope::Task),
            ("{{name}}", "{{id}}", TagScope::Job),
            ("{{lbrace}}{id}}", "{{id}}", TagScope::Job),
            (
                "{{nope}}{{id.nope}}{{{nnodes}}}",
                "{{nope}}{{id.nope}}{2}",
                TagScope::Job,
            ),
            ("{{tmpdir}}/{{node.name}}-{{node.cores}}", "/t/n7-2-3", TagScope::Node),
            ("{{taskid}}.{{task.index}}.{{node.id}}", "5.1.1", TagScope::Task),
        ] {
            assert_eq!(
                (&*tags.expand(template), tags.scope_of(template)),
                (expected.as_bytes(), scope),
                "{template}"
            );
        }
    }
}
