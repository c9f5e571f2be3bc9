// SPDX-License-Identifier: MPL-2.0
//! Asks an instance for its counts, and writes them in the text format of OpenMetrics 1.0.

use std::fmt::{Display, Write};

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::Idset;
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::job_list::Counts;
use ferroflux_wire::proto::job_manager::{QueueList, QueueStatus};
use ferroflux_wire::proto::resource::{SchedStatusGet, StatusGet};

type MetricLabels<'a> = Vec<(&'static str, &'a str)>;

#[derive(Default)]
struct MetricsPage(String);

impl MetricsPage {
    /// Writes a family. Each is a gauge, since purging jobs or restarting lowers every count.
    fn gauge<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (MetricLabels<'a>, impl Display)>,
    ) {
        let _ = writeln!(self.0, "# TYPE flux_{name} gauge\n# HELP flux_{name} {help}");
        for (labels, value) in samples {
            let escape = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            let labels: Vec<_> = labels
                .iter()
                .map(|(label, text)| format!("{label}=\"{}\"", escape(text)))
                .collect();
            let labels = if labels.is_empty() {
                String::new()
            } else {
                format!("{{{}}}", labels.join(","))
            };
            let _ = writeln!(self.0, "flux_{name}{labels} {value}");
        }
    }
}

/// The whole page, as the instance is now.
pub fn page() -> Result<String> {
    let (mut flux, mut page) = (Client::connect()?, MetricsPage::default());
    let started: f64 = flux.attr("broker.starttime")?.parse()?;
    page.gauge("start_time_seconds", "When the broker started.", [(vec![], started)]);
    let queues = flux.call(&QueueList)?.queues;
    jobs(&mut flux, &queues, &mut page)?;
    switches(&mut flux, &queues, &mut page)?;
    resources(&mut flux, &mut page)?;
    Ok(page.0 + "# EOF\n")
}

fn jobs(flux: &mut Client, queues: &[String], page: &mut MetricsPage) -> Result<()> {
    let stats = flux.job_stats()?;
    let by_state = |counts: Counts| {
        let states = counts.job_states;
        let active = [states.depend, states.priority, states.sched, states.run, states.cleanup];
        ["depend", "priority", "sched", "run", "cleanup"]
            .into_iter()
            .zip(active)
    };
    let by_result = |counts: Counts| {
        let inactive = [counts.successful, counts.failed, counts.canceled, counts.timeout];
        ["completed", "failed", "canceled", "timeout"].into_iter().zip(inactive)
    };
    let states = by_state(stats.all).map(|(state, count)| (vec![("state", state)], count));
    page.gauge("jobs", "Active jobs.", states);
    let results = by_result(stats.all).map(|(result, count)| (vec![("result", result)], count));
    page.gauge(
        "inactive_jobs",
        "Jobs that have ended and have not been purged.",
        results,
    );
    let counted = queues.iter().map(|name| {
        let found = stats.queues.iter().find(|queue| queue.name == *name);
        (name.as_str(), found.map(|queue| queue.counts).unwrap_or_default())
    });
    let states = counted.clone().flat_map(|(queue, counts)| {
        by_state(counts).map(move |(state, count)| (vec![("queue", queue), ("state", state)], count))
    });
    page.gauge("queue_jobs", "Active jobs of a named queue.", states);
    let results = counted.flat_map(|(queue, counts)| {
        by_result(counts).map(move |(result, count)| (vec![("queue", queue), ("result", result)], count))
    });
    page.gauge(
        "queue_inactive_jobs",
        "Jobs of a named queue that have ended and have not been purged.",
        results,
    );
    Ok(())
}

fn switches(flux: &mut Client, queues: &[String], page: &mut MetricsPage) -> Result<()> {
    let mut states = Vec::new();
    for name in queues.iter().map(Some).chain(queues.is_empty().then_some(None)) {
        let labels: MetricLabels = name.iter().map(|name| ("queue", name.as_str())).collect();
        states.push((labels, flux.call(&QueueStatus { name: name.cloned() })?));
    }
    let enabled = states
        .iter()
        .map(|(labels, state)| (labels.clone(), u8::from(state.enable)));
    page.gauge("queue_enabled", "Whether a queue takes jobs.", enabled);
    let started = states
        .iter()
        .map(|(labels, state)| (labels.clone(), u8::from(state.start)));
    page.gauge("queue_started", "Whether a queue starts jobs.", started);
    Ok(())
}

fn resources(flux: &mut Client, page: &mut MetricsPage) -> Result<()> {
    let status = flux.call(&SchedStatusGet)?;
    let all = status.all.without_scheduling();
    let down = all.restrict(status.down.ranks());
    let free = all.without(down.ranks()).difference(&status.allocated);
    let sets = [
        ("all", &all),
        ("free", &free),
        ("allocated", &status.allocated),
        ("down", &down),
    ];
    let counts = |count: fn(&ResourceSet) -> usize| sets.map(|(state, set)| (vec![("state", state)], count(set)));
    page.gauge(
        "nodes",
        "Nodes with any resource in a state.",
        counts(ResourceSet::node_count),
    );
    page.gauge("cores", "Cores in a state.", counts(ResourceSet::core_count));
    page.gauge("gpus", "GPUs in a state.", counts(ResourceSet::gpu_count));

    let status = flux.call(&StatusGet)?;
    let drained = status.drain.keys().fold(Idset::new(), |all, ranks| all.union(ranks));
    let ranks = [
        ("online", status.online),
        ("offline", status.offline),
        ("torpid", status.torpid),
        ("drained", drained),
        ("excluded", status.exclude),
    ];
    page.gauge(
        "ranks",
        "Brokers' ranks in a state.",
        ranks.map(|(state, ranks)| (vec![("state", state)], ranks.len())),
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::MetricsPage;

    #[test]
    fn a_label_cannot_leave_its_quotes() {
        let mut page = MetricsPage::default();
        page.gauge("x", "Help.", [(vec![("queue", "a\"}\n\\")], 1)]);
        assert_eq!(page.0.lines().last(), Some(r#"flux_x{queue="a\"}\n\\"} 1"#));
    }
}
