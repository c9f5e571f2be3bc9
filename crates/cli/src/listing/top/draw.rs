// SPDX-License-Identifier: MPL-2.0
//! The lines of `flux top`, each no wider than the terminal.

use std::iter::repeat_n;

use anyhow::Result;
use ferroflux_format::text;
use ferroflux_wire::proto::job_list::Counts;

use super::View;
use super::snapshot::{Gauge, MOST_JOBS, Queue, Snapshot};
use crate::listing::columns::DEFAULT;
use crate::listing::row::JobRow;
use crate::output::{Color, Format, Row, Style, when};

const KEYS: &str = "j/k move   h/l queue   d ended jobs   enter open   q back";
/// The most queues that have a line.
const MOST_QUEUES: usize = 6;
/// The width of what stands beside a gauge's bar.
const BESIDE_BAR: usize = 40;

/// Text that is safe to show, cut to `width`.
fn fit(line: &str, width: usize) -> String {
    let mut out = Vec::new();
    let _ = Style { width: Some(width), ..Style::default() }.write_line(&text::escape(line), &mut out);
    String::from_utf8_lossy(out.trim_ascii_end()).into_owned()
}

/// The whole view. With no `height` it has every job, and no cursor.
pub fn frame(view: &View, width: usize, height: Option<usize>, color: bool) -> Result<Vec<String>> {
    let snapshot = view.snapshot.as_deref();
    let queue = snapshot.and_then(|snapshot| snapshot.query.queue.as_ref()).map(|name| format!("   queue {name}"));
    let clock = snapshot.and_then(|snapshot| when::format(snapshot.time.as_secs_f64(), "%T")).unwrap_or_default();
    let mut lines = vec![fit(&format!("{clock:8}   {}{}", view.title, queue.unwrap_or_default()), width)];
    if let Some(snapshot) = snapshot {
        lines.extend(snapshot.gauges.iter().filter(|gauge| gauge.total > 0).map(|it| gauge(it, width, color)));
        lines.push(fit(&format!("jobs   {}", summary(&snapshot.counts)), width));
        lines.extend(queues(snapshot).iter().map(|line| fit(line, width)));
        lines.push(fit(&omission(snapshot), width));
        let room = height.map(|height| height.saturating_sub(lines.len() + 2).max(1));
        lines.extend(jobs(&snapshot.jobs, room.map(|room| (view.cursor.0, room)), width, color)?);
    }
    if let Some(height) = height {
        lines.resize(height.saturating_sub(1), String::new());
        let notice = view.notice.as_ref().map(|notice| Color::Yellow.paint(fit(notice, width), color).to_string());
        lines.push(notice.unwrap_or_else(|| fit(KEYS, width)));
    }
    Ok(lines)
}

fn gauge(&Gauge { name, total, used, down }: &Gauge, width: usize, color: bool) -> String {
    let figures = format!("{used}/{total} used{}", if down > 0 { format!(", {down} down") } else { String::new() });
    let Some(cells) = width.checked_sub(BESIDE_BAR).filter(|&cells| cells >= 10) else {
        return fit(&format!("{name:<7}{figures}"), width);
    };
    // Anything at all gets a cell.
    let used_cells = (used * cells).div_ceil(total);
    let down_cells = (down * cells).div_ceil(total).min(cells - used_cells);
    let run = |mark, count| repeat_n(mark, count).collect::<String>();
    let (used, down) = (Color::Green.paint(run('|', used_cells), color), Color::Red.paint(run('x', down_cells), color));
    format!("{name:<6}[{used}{}{down}] {}", run(' ', cells - used_cells - down_cells), fit(&figures, BESIDE_BAR - 9))
}

fn summary(counts: &Counts) -> String {
    let (running, pending, failed) = (counts.running(), counts.pending(), counts.unsuccessful());
    format!("{running} running, {pending} pending, {} completed, {failed} failed", counts.successful)
}

/// Says so if only some of the jobs were fetched.
fn omission(Snapshot { query, counts, jobs, .. }: &Snapshot) -> String {
    let all = if query.ended { counts.successful + counts.unsuccessful() } else { counts.running() + counts.pending() };
    if jobs.len() >= MOST_JOBS && all > jobs.len() as u64 {
        format!("       {} of {all} are shown; `flux jobs --count=0` lists any number", jobs.len())
    } else {
        String::new()
    }
}

/// A line for the chosen queue, or for each named one, or for an anonymous one that is stopped or disabled.
fn queues(snapshot: &Snapshot) -> Vec<String> {
    let is_shown = |queue: &&Queue| match &snapshot.query.queue {
        Some(_) => queue.name == snapshot.query.queue,
        None => queue.name.is_some() || !queue.state.start || !queue.state.enable,
    };
    let line = |Queue { name, state, counts }: &Queue| {
        let hindrances =
            [(state.start, "stopped", &state.stop_reason), (state.enable, "disabled", &state.disable_reason)];
        let hindrances = hindrances.into_iter().filter(|(is_on, ..)| !is_on).map(|(_, word, reason)| {
            reason.as_ref().map_or_else(|| format!("; {word}"), |reason| format!("; {word} ({reason})"))
        });
        let name = name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
        format!(
            "queue  {name}{} running, {} pending{}",
            counts.running(),
            counts.pending(),
            hindrances.collect::<String>()
        )
    };
    let mut lines: Vec<_> = snapshot.queues.iter().filter(is_shown).map(line).collect();
    if lines.len() > MOST_QUEUES {
        let more = lines.drain(MOST_QUEUES - 1..).count();
        lines.push(format!("queue  and {more} more"));
    }
    lines
}

/// The headings and the jobs. `window` is the place of the cursor and the number of lines for jobs.
fn jobs(rows: &[JobRow], window: Option<(usize, usize)>, width: usize, color: bool) -> Result<Vec<String>> {
    let format = Format::<JobRow>::parse(DEFAULT.format)?;
    let (layout, mut header) = (format.fit(rows.iter(), true)?, "  ".to_owned());
    layout.header(&mut header)?;
    let mut lines = vec![fit(&header, width)];
    let (first, count) = window.map_or((0, rows.len()), |(cursor, room)| (cursor - cursor % room, room));
    for (place, row) in rows.iter().enumerate().skip(first).take(count) {
        let is_chosen = window.is_some_and(|(cursor, _)| cursor == place);
        let is_instance = row.job.result.is_none() && row.uri().is_some();
        let mut line = [if is_chosen { '>' } else { ' ' }, if is_instance { '+' } else { ' ' }].into_iter().collect();
        layout.row(row, &mut line)?;
        let line = fit(&line, width);
        lines.push(match row.color() {
            _ if is_chosen && color => format!("\x1b[7m{line}\x1b[0m"),
            Some(own) => own.paint(line, color).to_string(),
            None => line,
        });
    }
    Ok(lines)
}
