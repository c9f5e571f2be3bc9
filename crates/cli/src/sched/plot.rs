// SPDX-License-Identifier: MPL-2.0
//! The plot of `flux simulate`, as SVG: for each policy, the share of jobs that started within a given time.

use std::fmt::{self, Display, Formatter};

use ferroflux_sched::ReplayReport;

use crate::output::svg::{self, label};

const SIZE: (f64, f64) = (760.0, 480.0);
/// The edges of the area that the curves are drawn in.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 730.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 420.0;
/// The marks of the time axis, in seconds. The axis ends at the first that is beyond every wait.
const MARKS: [(f64, &str); 9] = [
    (1.0, "1s"),
    (10.0, "10s"),
    (60.0, "1m"),
    (600.0, "10m"),
    (3600.0, "1h"),
    (21_600.0, "6h"),
    (86_400.0, "1d"),
    (604_800.0, "7d"),
    (2_592_000.0, "30d"),
];
/// Okabe and Ito's colours, which the colour-blind can tell apart.
const COLOURS: [&str; 4] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"];
const POINTS: u32 = 200;

/// The waits of some replays of one trace. It displays as a whole SVG document.
pub struct Waits<'a>(pub &'a [ReplayReport]);

impl Waits<'_> {
    /// Where the time axis ends, in seconds.
    fn longest(&self) -> f64 {
        let longest = self.0.iter().map(|report| report.wait.max).fold(10.0, f64::max);
        MARKS
            .into_iter()
            .map(|(mark, _)| mark)
            .find(|&mark| mark >= longest)
            .unwrap_or(longest)
    }

    fn axes(&self, f: &mut Formatter) -> fmt::Result {
        for (mark, name) in MARKS.into_iter().filter(|&(mark, _)| mark <= self.longest()) {
            let x = LEFT + (RIGHT - LEFT) * mark.log(self.longest());
            writeln!(f, r##"<path d="M{x:.1} {TOP}V{BOTTOM}" stroke="#ddd"/>"##)?;
            label(f, (x, BOTTOM + 18.0), "middle", name)?;
        }
        for percent in (0..=100).step_by(20) {
            let y = height(f64::from(percent) / 100.0);
            writeln!(f, r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#ddd"/>"##)?;
            label(f, (LEFT - 8.0, y + 4.0), "end", &format!("{percent}%"))?;
        }
        label(
            f,
            (LEFT.midpoint(RIGHT), BOTTOM + 44.0),
            "middle",
            "Time from submission to start",
        )
    }

    fn curve(&self, f: &mut Formatter, report: &ReplayReport, colour: &str) -> fmt::Result {
        write!(
            f,
            r#"<polyline fill="none" stroke="{colour}" stroke-width="2" points=""#
        )?;
        for along in (0..=POINTS).map(|point| f64::from(point) / f64::from(POINTS)) {
            let time = self.longest().powf(along);
            let share = report.waits.partition_point(|&wait| wait <= time) as f64 / report.jobs as f64;
            write!(f, "{:.1},{:.1} ", LEFT + (RIGHT - LEFT) * along, height(share))?;
        }
        writeln!(f, r#""/>"#)
    }
}

impl Display for Waits<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        svg::begin(f, SIZE, 13)?;
        if let Some(ReplayReport { jobs, cores, .. }) = self.0.first() {
            label(
                f,
                (LEFT, TOP - 20.0),
                "start",
                &format!("Share of jobs that had started ({jobs} jobs, {cores} cores)"),
            )?;
        }
        self.axes(f)?;
        for ((row, report), colour) in (1..).zip(self.0).zip(COLOURS.into_iter().cycle()) {
            self.curve(f, report, colour)?;
            let (x, y, slowdown) = (LEFT + 14.0, TOP + 20.0 * f64::from(row), report.mean_bounded_slowdown);
            writeln!(f, r#"<path d="M{x} {y}h22" stroke="{colour}" stroke-width="3"/>"#)?;
            label(
                f,
                (x + 30.0, y + 4.0),
                "start",
                &format!("{}: slowdown {slowdown:.1}", report.policy),
            )?;
        }
        writeln!(f, "</svg>")
    }
}

fn height(share: f64) -> f64 {
    BOTTOM - (BOTTOM - TOP) * share
}
