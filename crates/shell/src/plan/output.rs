// SPDX-License-Identifier: MPL-2.0
//! Where a step's output goes, and which node writes each file.
//!
//! A node empties a file when it opens it, and nodes start at different times. So two nodes must never open one path:
//! the later would erase the output of the earlier. Unless a template gives each node names of its own, the step's
//! first node writes all of its files.

use ferroflux_format::Idset;
use ferroflux_jobspec::shell_options::OpenMode;
use ferroflux_wire::proto::shell::{Sink, Stream};
use rustc_hash::FxHashSet;

use super::StepPlan;
use super::template::{TagScope, Tags};

/// The tags that never have the same value on two nodes.
const DISTINCT_TAGS: [&str; 6] = [
    "{{node.id}}",
    "{{node.broker_rank}}",
    "{{tmpdir}}",
    "{{task.id}}",
    "{{task.rank}}",
    "{{taskid}}",
];

/// A file, and the tasks whose output goes to it.
pub struct OutputFile {
    /// As the template gives it, so it may be relative.
    pub path: Vec<u8>,
    pub tasks: Idset,
}

impl StepPlan<'_> {
    /// The template of the file that a stream goes to, and whether its lines are labelled.
    pub fn file_of(&self, stream: Stream) -> Option<(&str, bool)> {
        let output = &self.options.output;
        let destination = if stream == Stream::Stdout {
            &output.stdout
        } else {
            output.stderr_destination()
        };
        let labelled = destination.label.0 || (stream == Stream::Stderr && output.stderr.label.0);
        Some((destination.path.as_deref()?, labelled))
    }

    /// Whether the files of a stream are emptied when they are opened. Those of a later attempt keep the output of the
    /// earlier ones, unless each attempt has its own.
    pub fn truncates(&self, stream: Stream) -> bool {
        let is_per_attempt = self
            .file_of(stream)
            .is_some_and(|(template, _)| template.contains("{{attempt}}"));
        self.options.output.mode == OpenMode::Truncate && (!self.appends_output || is_per_attempt)
    }

    pub fn sink_of(&self, stream: Stream) -> Sink {
        match self.file_of(stream) {
            None if self.runs_job_shell() => Sink::ExecLog,
            None => Sink::Kvs,
            Some((template, _)) if self.nodes_may_share(template) => Sink::SharedFile,
            Some(_) => Sink::LocalFiles,
        }
    }

    /// Whether a template may give the same path on two nodes.
    fn nodes_may_share(&self, template: &str) -> bool {
        let node_count = self.resources.node_count();
        if node_count == 1 || DISTINCT_TAGS.iter().any(|tag| template.contains(tag)) {
            return false;
        }
        // Brokers that run on one machine have one host name.
        !template.contains("{{node.name}}") || FxHashSet::from_iter(self.resources.hosts().iter()).len() < node_count
    }

    /// The files that this node writes a stream to. A path may come more than once.
    pub fn output_files(&self, stream: Stream) -> Vec<OutputFile> {
        let Some((template, _)) = self.file_of(stream) else {
            return Vec::new();
        };
        let (own_tags, taskmap) = (self.tags(0, 0), &self.layout.taskmap);
        let is_shared = self.nodes_may_share(template);
        if is_shared && self.position > 0 {
            return Vec::new();
        }
        let scope = own_tags.scope_of(template);
        if scope == TagScope::Job {
            return files_on_node(template, scope, own_tags, Idset::below(taskmap.task_count()));
        }
        if !is_shared {
            return files_on_node(template, scope, own_tags, self.ranks().collect());
        }
        let mut files = Vec::new();
        for (node, target) in (0..).zip(self.resources.targets()) {
            let host = target.host.as_deref().unwrap_or(&self.host);
            let tags = Tags {
                node,
                host,
                broker: target.rank,
                children: target.children,
                ..own_tags
            };
            files.extend(files_on_node(template, scope, tags, taskmap.tasks_on(node)));
        }
        files
    }

    /// How many files this node opens for the step's output.
    pub fn output_file_count(&self) -> usize {
        let files = Stream::BOTH.into_iter().flat_map(|stream| self.output_files(stream));
        FxHashSet::from_iter(files.map(|file| file.path)).len()
    }
}

/// The files that a template names for some `tasks` of the node that `tags` describe.
fn files_on_node(template: &str, scope: TagScope, tags: Tags, tasks: Idset) -> Vec<OutputFile> {
    if scope != TagScope::Task {
        return vec![OutputFile {
            path: tags.expand(template).into_owned(),
            tasks,
        }];
    }
    let file_of_task = |(local_id, rank)| OutputFile {
        path: Tags {
            task: (rank, local_id),
            ..tags
        }
        .expand(template)
        .into_owned(),
        tasks: Idset::single(rank),
    };
    (0..).zip(tasks.iter()).map(file_of_task).collect()
}
