// SPDX-License-Identifier: MPL-2.0
//! `flux jobs --timeline`: jobs over nodes and time, as SVG.
//!
//! Each node is a band as high as its cores, of which a job fills its share. Listings do not say which cores a job had,
//! so it is drawn on the lowest that were free. Each attempt of a job has a bar of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use ferroflux_format::{Hostlist, Idset, Rank, Timestamp, text};
use ferroflux_job::{AttemptNumber, JobResult};
use ferroflux_resource::{Children, ResourceSet};
use ferroflux_wire::proto::job_list::AttemptSpan;
use unicode_width::UnicodeWidthStr;

use super::row::JobRow;
use crate::output::svg::{self, label, markup};
use crate::output::{counted, short_duration, when};

const WIDTH: f64 = 1200.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 56.0;
/// The height that the nodes share, and the most that one gets.
const HEIGHT: f64 = 720.0;
const TALLEST_NODE: f64 = 160.0;
/// The room that a line of text, and a letter in it, takes.
const LINE: f64 = 14.0;
const LETTER: f64 = 7.0;
/// The steps of the time axis, in seconds.
const STEPS: [f64; 16] = [
    0.01,
    0.1,
    0.5,
    1.0,
    2.0,
    5.0,
    15.0,
    60.0,
    300.0,
    900.0,
    3600.0,
    10_800.0,
    21_600.0,
    86_400.0,
    604_800.0,
    2_592_000.0,
];
const MOST_MARKS: f64 = 12.0;
/// Okabe and Ito's colours, which the colour-blind can tell apart.
const LEGEND: [(BarEnding, &str, &str); 6] = [
    (BarEnding::None, "running", "#56b4e9"),
    (BarEnding::Result(JobResult::Completed), "completed", "#2fb58f"),
    (BarEnding::Result(JobResult::Failed), "failed", "#e8752a"),
    (BarEnding::Result(JobResult::Timeout), "timeout", "#f0e442"),
    (BarEnding::Result(JobResult::Canceled), "canceled", "#bbbbbb"),
    (BarEnding::Requeued, "requeued", "#cc79a7"),
];

/// How the attempt of a bar ended.
#[derive(Clone, Copy, PartialEq)]
enum BarEnding {
    None,
    Result(JobResult),
    Requeued,
}

struct TimelineNode {
    host: String,
    cores: u32,
    /// The cores that are drawn as taken, and until when.
    taken: Vec<(Timestamp, Idset)>,
    free: Idset,
}

impl TimelineNode {
    /// Finds cores for a job. Jobs come in order of their start.
    fn place(&mut self, start: Timestamp, end: Timestamp, cores: usize) -> Idset {
        for (_, cores) in self.taken.extract_if(.., |(until, _)| *until <= start) {
            self.free.insert_all(&cores);
        }
        let cores = self.free.lowest(cores);
        self.free.remove_all(&cores);
        self.cores = self.cores.max(cores.last().map_or(0, |last| last + 1));
        self.taken.push((end, cores.clone()));
        cores
    }
}

struct Bar<'a> {
    row: &'a JobRow,
    number: AttemptNumber,
    attempt: AttemptSpan,
    start: Timestamp,
    end: Timestamp,
    /// Consecutive ranks that gave it the same cores.
    cores: Vec<(u32, u32, Idset)>,
}

/// The jobs that have started. It displays as a whole SVG document.
pub struct Timeline<'a> {
    nodes: BTreeMap<u32, TimelineNode>,
    bars: Vec<Bar<'a>>,
    start: Timestamp,
    seconds: f64,
}

impl<'a> Timeline<'a> {
    /// Lays out the jobs that have started, unless none has. `machine` says how many cores the nodes have.
    /// `read_r` is asked only about jobs on parts of several nodes; without an answer their cores are spread evenly.
    pub fn new(
        rows: &'a [JobRow],
        machine: &ResourceSet,
        mut read_r: impl FnMut(&JobRow, AttemptNumber) -> Option<ResourceSet>,
    ) -> Option<Timeline<'a>> {
        let (mut bars, mut nodes) = (Vec::new(), BTreeMap::new());
        for row in rows {
            for (number, attempt) in (0..=u16::MAX).map(AttemptNumber).zip(row.job.attempt_spans()) {
                let (start, end) = (attempt.t_run, attempt.t_cleanup.unwrap_or(row.now).max(attempt.t_run));
                bars.push(Bar {
                    row,
                    number,
                    attempt,
                    start,
                    end,
                    cores: Vec::new(),
                });
            }
        }
        bars.sort_by_key(|bar| bar.start);
        for bar in &mut bars {
            let ranks: Idset = bar.attempt.ranks.parse().unwrap_or_default();
            let hosts: Hostlist = bar.attempt.nodelist.parse().unwrap_or_default();
            let (cores, count) = (bar.attempt.ncores as usize, ranks.len());
            let whole = || Some(machine.restrict(&ranks)).filter(|whole| whole.core_count() == cores);
            let held = (count > 1)
                .then(|| whole().or_else(|| read_r(bar.row, bar.number)))
                .flatten();
            for (place, rank) in ranks.iter().enumerate() {
                let node = nodes.entry(rank).or_insert_with(|| TimelineNode {
                    host: hosts.get(place).unwrap_or_default(),
                    cores: machine
                        .children(Rank(rank))
                        .map_or(1, |children| children.cores.len() as u32),
                    taken: Vec::new(),
                    free: Idset::below(Children::MAX),
                });
                let known = held
                    .as_ref()
                    .and_then(|held| held.children(Rank(rank)))
                    .map(|held| held.cores.len());
                let share = known.unwrap_or(cores / count + usize::from(place < cores % count));
                let share = node.place(bar.start, bar.end, share.max(1));
                match bar.cores.last_mut() {
                    Some((_, last, same)) if *last + 1 == rank && *same == share => *last = rank,
                    _ => bar.cores.push((rank, rank, share)),
                }
            }
        }
        bars.retain(|bar| !bar.cores.is_empty());
        let (start, end) = (bars.first()?.start, bars.iter().map(|bar| bar.end).max()?);
        Some(Timeline {
            nodes,
            bars,
            start,
            seconds: end.since(start).as_secs_f64().max(STEPS[0]),
        })
    }

    fn node_height(&self) -> f64 {
        (HEIGHT / self.nodes.len() as f64).min(TALLEST_NODE)
    }

    fn bottom(&self) -> f64 {
        TOP + self.node_height() * self.nodes.len() as f64
    }

    fn axes(&self, f: &mut Formatter, left: f64) -> fmt::Result {
        let (height, bottom) = (self.node_height(), self.bottom());
        let step = STEPS
            .into_iter()
            .find(|step| self.seconds / step <= MOST_MARKS)
            .unwrap_or(self.seconds / MOST_MARKS);
        for seconds in (0..)
            .map(|mark| f64::from(mark) * step)
            .take_while(|&seconds| seconds <= self.seconds)
        {
            let x = left + (RIGHT - left) * seconds / self.seconds;
            writeln!(f, r##"<path d="M{x:.1} {TOP}V{:.1}" stroke="#ddd"/>"##, bottom + 4.0)?;
            label(
                f,
                (x, bottom + 18.0),
                "middle",
                &ferroflux_format::duration::format(seconds),
            )?;
        }
        for (place, (rank, node)) in self.nodes.iter().enumerate().step_by((LINE / height).ceil() as usize) {
            let y = TOP + height * place as f64;
            writeln!(f, r##"<path d="M{left} {y:.1}H{RIGHT}" stroke="#ddd"/>"##)?;
            label(
                f,
                (left - 8.0, y + height / 2.0 + 4.0),
                "end",
                &format!("{} ({rank})", node.host),
            )?;
        }
        writeln!(f, r##"<path d="M{left} {bottom:.1}H{RIGHT}" stroke="#888"/>"##)?;
        let start = when::format(self.start.as_secs_f64(), "%F %T %Z").unwrap_or_default();
        label(
            f,
            (left.midpoint(RIGHT), bottom + 40.0),
            "middle",
            &format!("Time since {start}"),
        )
    }

    /// The tops and bottoms of a job's rectangles. Those that touch are one.
    fn extents(&self, bar: &Bar, places: &BTreeMap<u32, usize>) -> Vec<(f64, f64)> {
        let mut extents: Vec<(f64, f64)> = Vec::new();
        for (rank, cores) in bar
            .cores
            .iter()
            .flat_map(|(first, last, cores)| (*first..=*last).map(move |rank| (rank, cores)))
        {
            let y = |core: u32| {
                TOP + self.node_height() * (places[&rank] as f64 + f64::from(core) / f64::from(self.nodes[&rank].cores))
            };
            for (top, bottom) in cores.ranges().map(|range| (y(*range.start()), y(range.end() + 1))) {
                match extents.last_mut() {
                    Some((_, end)) if top - *end < 1e-6 => *end = bottom,
                    _ => extents.push((top, bottom)),
                }
            }
        }
        extents
    }

    fn bar(&self, f: &mut Formatter, bar: &Bar, left: f64, places: &BTreeMap<u32, usize>) -> fmt::Result {
        let Bar {
            row: row @ JobRow { job, .. },
            number,
            attempt,
            start,
            end,
            ..
        } = bar;
        let x_of = |time: &Timestamp| left + (RIGHT - left) * time.since(self.start).as_secs_f64() / self.seconds;
        let (x, width) = (x_of(start), (x_of(end) - x_of(start)).max(0.5));
        let (ending, status, info) = if usize::from(number.0) < job.past_attempts.len() {
            (
                BarEnding::Requeued,
                format!("attempt {number} was requeued"),
                attempt.nodelist.clone(),
            )
        } else {
            (
                job.result.map_or(BarEnding::None, BarEnding::Result),
                job.status().to_owned(),
                row.contextual_info(),
            )
        };
        let colour = LEGEND
            .iter()
            .find(|(known, ..)| *known == ending)
            .map_or("black", |(.., colour)| colour);
        let (name, time) = (
            job.name.as_deref().unwrap_or_default(),
            short_duration(end.since(*start).as_secs_f64()),
        );
        let about = format!("{} {name}: {}, {status}, {time}, {info}", job.id, row.username());
        writeln!(f, "<g><title>{}</title>", markup(&about))?;
        let name = text::escape(name);
        for (top, bottom) in self.extents(bar, places) {
            let height = bottom - top;
            let edge = (width.min(height) / 8.0).min(1.0);
            write!(
                f,
                r#"<rect x="{x:.2}" y="{top:.2}" width="{width:.2}" height="{height:.2}" "#
            )?;
            writeln!(f, r#"fill="{colour}" stroke="white" stroke-width="{edge:.2}"/>"#)?;
            if height >= LINE && width >= LETTER * (name.width() + 1) as f64 {
                label(f, (x + width / 2.0, top + height / 2.0 + 4.0), "middle", &name)?;
            }
        }
        writeln!(f, "</g>")
    }
}

impl Display for Timeline<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let longest = self
            .nodes
            .iter()
            .map(|(rank, node)| node.host.len() + rank.to_string().len())
            .max()
            .unwrap_or(0);
        let (left, height) = (
            (LETTER * (longest + 3) as f64 + 20.0).min(WIDTH / 3.0),
            (self.bottom() + 54.0).ceil(),
        );
        let jobs: BTreeSet<_> = self.bars.iter().map(|bar| bar.row.job.id).collect();
        svg::begin(f, (WIDTH, height), 12)?;
        label(
            f,
            (left, 32.0),
            "start",
            &format!(
                "{} on {}",
                counted(jobs.len(), "job"),
                counted(self.nodes.len(), "node")
            ),
        )?;
        for (place, (_, name, colour)) in (1..).zip(LEGEND.iter().rev()) {
            let x = RIGHT - 95.0 * f64::from(place);
            writeln!(f, r#"<rect x="{x}" y="22" width="12" height="12" fill="{colour}"/>"#)?;
            label(f, (x + 17.0, 32.0), "start", name)?;
        }
        self.axes(f, left)?;
        let places = self.nodes.keys().copied().zip(0..).collect();
        for bar in &self.bars {
            self.bar(f, bar, left, &places)?;
        }
        writeln!(f, "</svg>")
    }
}
