// SPDX-License-Identifier: MPL-2.0
//! Lays out the view of `flux top`. Every piece of text that a user can choose goes through [`fit`], which escapes it.

use std::io::{self, Write};

use anyhow::Result;
use ferroflux_format::text;
use ferroflux_wire::proto::job_list::Counts;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::prelude::IntoCrossterm;
use ratatui::style::Style as TextStyle;
use ratatui::text::{Line, Span};
use ratatui::widgets::{HighlightSpacing, List, ListState, Paragraph};

use super::InstanceView;
use super::snapshot::{MOST_ARRAYS, MOST_JOBS, QueueSummary, Snapshot, UsageGauge};
use crate::listing::arrays::{self, ArrayRow};
use crate::listing::columns::DEFAULT;
use crate::listing::row::JobRow;
use crate::output::{Color, Format, Row, Style, when};

const KEYS: &str = "j/k move   h/l queue   d ended jobs   enter open   q back";
/// The most queues that have a line.
const MOST_QUEUES: usize = 6;
/// The width of what stands beside a gauge's bar.
const BESIDE_BAR: usize = 40;

/// Escapes the control characters in `line`, and cuts it to `width`.
fn fit(line: &str, width: usize) -> String {
    let mut out = Vec::new();
    let _ = Style {
        width: Some(width),
        ..Style::default()
    }
    .write_line(&text::escape(line), &mut out);
    String::from_utf8_lossy(out.trim_ascii_end()).into_owned()
}

fn style_of(color: Option<Color>, enabled: bool) -> TextStyle {
    let plain = TextStyle::new();
    match color.filter(|_| enabled) {
        Some(Color::Red) => plain.red().bold(),
        Some(Color::Green) => plain.green().bold(),
        Some(Color::Blue) => plain.blue().bold(),
        Some(Color::Gray) => plain.gray(),
        Some(Color::Yellow) => plain.yellow(),
        None => plain,
    }
}

/// The text of a view, for a given width.
pub struct TopPage {
    /// The title, gauges, queues, arrays and column headings.
    header: Vec<Line<'static>>,
    /// A line for each job, without the first column, which is for the cursor.
    jobs: Vec<Span<'static>>,
    footer: Span<'static>,
    color: bool,
}

impl TopPage {
    pub fn new(view: &InstanceView, width: usize, color: bool) -> Result<TopPage> {
        let footer = match &view.notice {
            Some(notice) => Span::styled(fit(notice, width), style_of(Some(Color::Yellow), color)),
            None => fit(KEYS, width).into(),
        };
        let mut page = TopPage {
            header: Vec::new(),
            jobs: Vec::new(),
            footer,
            color,
        };
        let line = |text: &str| Line::from(fit(text, width));
        let Some(snapshot) = view.snapshot.as_deref() else {
            page.header.push(line(&format!("{:8}   {}", "", view.title)));
            return Ok(page);
        };
        let queue = snapshot
            .query
            .queue
            .as_ref()
            .map(|name| format!("   queue {name}"))
            .unwrap_or_default();
        let clock = when::format(snapshot.time.as_secs_f64(), "%T").unwrap_or_default();
        page.header.push(line(&format!("{clock:8}   {}{queue}", view.title)));
        page.header.extend(
            snapshot
                .gauges
                .iter()
                .filter(|gauge| gauge.total > 0)
                .map(|it| gauge(it, width, color)),
        );
        page.header.push(line(&format!("jobs   {}", summary(&snapshot.counts))));
        page.header.extend(queues(snapshot).iter().map(|queue| line(queue)));
        page.add_arrays(&snapshot.arrays, width)?;
        page.header.push(line(&omission(snapshot)));

        let format = Format::<JobRow>::parse(DEFAULT.format)?;
        let columns = format.fit(snapshot.jobs.iter(), true)?;
        let mut headings = "  ".to_owned();
        columns.header(&mut headings)?;
        page.header.push(line(&headings));
        for row in &snapshot.jobs {
            let is_instance = row.job.result.is_none() && row.uri().is_some();
            let mut text = String::from(if is_instance { '+' } else { ' ' });
            columns.row(row, &mut text)?;
            page.jobs.push(Span::styled(
                fit(&text, width.saturating_sub(1)),
                style_of(row.color(), color),
            ));
        }
        Ok(page)
    }

    /// Adds a table of the latest arrays to the header, if there are any.
    fn add_arrays(&mut self, arrays: &[ArrayRow], width: usize) -> Result<()> {
        if arrays.is_empty() {
            return Ok(());
        }
        let shown = &arrays[..arrays.len().min(MOST_ARRAYS)];
        let format = Format::<ArrayRow>::parse(arrays::DEFAULT.format)?;
        let columns = format.fit(shown.iter(), true)?;
        let mut headings = " ".to_owned();
        columns.header(&mut headings)?;
        self.header.extend([Line::default(), fit(&headings, width).into()]);
        for row in shown {
            let mut text = " ".to_owned();
            columns.row(row, &mut text)?;
            let style = style_of(row.color(), self.color);
            self.header.push(Span::styled(fit(&text, width), style).into());
        }
        if arrays.len() > shown.len() {
            self.header
                .push(fit("       there are more; `flux jobs --arrays -A` lists them", width).into());
        }
        Ok(())
    }

    /// Draws the page of jobs that has the one at `cursor`.
    pub fn render(self, frame: &mut Frame, cursor: usize) {
        let heights = [
            Constraint::Max(self.header.len() as u16),
            Constraint::Min(1),
            Constraint::Length(1),
        ];
        let [header, jobs, footer] = Layout::vertical(heights).areas(frame.area());
        let first = cursor - cursor % usize::from(jobs.height.max(1));
        let mut state = ListState::default().with_offset(first).with_selected(Some(cursor));
        let highlight = if self.color {
            TextStyle::new().reversed()
        } else {
            TextStyle::new()
        };
        let list = List::new(self.jobs).highlight_symbol(">").highlight_style(highlight);
        frame.render_widget(Paragraph::new(self.header), header);
        frame.render_stateful_widget(list.highlight_spacing(HighlightSpacing::Always), jobs, &mut state);
        frame.render_widget(self.footer, footer);
    }

    /// Prints the header and every job as ordinary lines, for `--once`.
    pub fn print(self, out: &mut impl Write) -> io::Result<()> {
        ratatui::crossterm::style::force_color_output(self.color);
        let jobs = self.jobs.into_iter().map(|job| Line::from(vec![" ".into(), job]));
        for line in self.header.into_iter().chain(jobs) {
            for span in line {
                write!(out, "{}", span.style.into_crossterm().apply(span.content))?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}

fn gauge(
    &UsageGauge {
        name,
        total,
        used,
        down,
    }: &UsageGauge,
    width: usize,
    color: bool,
) -> Line<'static> {
    let figures = format!(
        "{used}/{total} used{}",
        if down > 0 {
            format!(", {down} down")
        } else {
            String::new()
        }
    );
    let Some(cells) = width.checked_sub(BESIDE_BAR).filter(|&cells| cells >= 10) else {
        return fit(&format!("{name:<7}{figures}"), width).into();
    };
    // Rounding up makes any nonzero amount visible.
    let used_cells = (used * cells).div_ceil(total);
    let down_cells = (down * cells).div_ceil(total).min(cells - used_cells);
    Line::from(vec![
        format!("{name:<6}[").into(),
        Span::styled("|".repeat(used_cells), style_of(Some(Color::Green), color)),
        " ".repeat(cells - used_cells - down_cells).into(),
        Span::styled("x".repeat(down_cells), style_of(Some(Color::Red), color)),
        format!("] {}", fit(&figures, BESIDE_BAR - 9)).into(),
    ])
}

fn summary(counts: &Counts) -> String {
    let (running, pending, failed) = (counts.running(), counts.pending(), counts.unsuccessful());
    format!(
        "{running} running, {pending} pending, {} completed, {failed} failed",
        counts.successful
    )
}

/// A note that only some of the jobs were fetched, or an empty line.
fn omission(
    Snapshot {
        query, counts, jobs, ..
    }: &Snapshot,
) -> String {
    let all = if query.ended {
        counts.successful + counts.unsuccessful()
    } else {
        counts.running() + counts.pending()
    };
    if jobs.len() >= MOST_JOBS && all > jobs.len() as u64 {
        format!(
            "       {} of {all} are shown; `flux jobs --count=0` lists any number",
            jobs.len()
        )
    } else {
        String::new()
    }
}

/// A line for the chosen queue, or for each named one, or for an anonymous one that is stopped or disabled.
fn queues(snapshot: &Snapshot) -> Vec<String> {
    let is_shown = |queue: &&QueueSummary| match &snapshot.query.queue {
        Some(_) => queue.name == snapshot.query.queue,
        None => queue.name.is_some() || !queue.state.start || !queue.state.enable,
    };
    let line = |QueueSummary { name, state, counts }: &QueueSummary| {
        let name = name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
        let mut line = format!(
            "queue  {name}{} running, {} pending",
            counts.running(),
            counts.pending()
        );
        let switches = [
            (state.start, "stopped", &state.stop_reason),
            (state.enable, "disabled", &state.disable_reason),
        ];
        for (_, word, reason) in switches.into_iter().filter(|(is_on, ..)| !is_on) {
            line += &reason
                .as_ref()
                .map_or_else(|| format!("; {word}"), |reason| format!("; {word} ({reason})"));
        }
        line
    };
    let mut lines: Vec<_> = snapshot.queues.iter().filter(is_shown).map(line).collect();
    if lines.len() > MOST_QUEUES {
        let more = lines.drain(MOST_QUEUES - 1..).count();
        lines.push(format!("queue  and {more} more"));
    }
    lines
}
