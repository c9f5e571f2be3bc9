// SPDX-License-Identifier: MPL-2.0
//! `flux top`: what each key does, and when the view is fetched and drawn.
//!
//! Each instance is queried from a thread of its own, so the keys still work while an instance hangs.

mod draw;
mod screen;
mod snapshot;

use std::io;
use std::process::ExitCode;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use draw::TopPage;
use ferroflux_client::{Client, Error, Locator, Uri};
use ferroflux_format::JobId;
use ferroflux_format::duration::Fsd;
use ferroflux_job::State;
use screen::{KeyAction, Screen};
use snapshot::{Snapshot, TopQuery};

use crate::command::Run;
use crate::control::targets::myself;
use crate::output::{ColorOption, terminal_width};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// Show an instance's resources, queues and jobs as they change
#[derive(clap::Parser)]
#[command(after_help = "\
Keys:
  j, k, up, down      move through the jobs; also page up and down, g and G
  h, l, left, right   move through the queues
  d                   show the jobs that have ended, or the active ones again
  enter               open the instance that the job is
  q                   go back to the enclosing instance, or quit

Example:
  flux top --queue=batch")]
pub struct Top {
    /// Start with this queue
    #[arg(short, long, value_name = "NAME")]
    queue: Option<String>,
    /// The time between two updates
    #[arg(short, long, value_name = "DURATION", default_value = "1s")]
    interval: Fsd,
    /// Print the view once, which needs no terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    color: ColorOption,
    /// The instance, as `flux uri` takes it [default: the enclosing one]
    target: Option<String>,
}

enum TopEvent {
    Key(KeyAction),
    /// The answer to a query of the view that has this number.
    Fetched(u64, Result<Box<Snapshot>, Error>),
}

/// The view of one instance.
struct InstanceView {
    number: u64,
    /// The path of job ids from the first instance to this one.
    title: String,
    query: TopQuery,
    snapshot: Option<Box<Snapshot>>,
    /// The line of the selected job.
    cursor: usize,
    /// The cursor follows this job when the list changes. If the job leaves the list, the cursor keeps its line.
    selected: Option<JobId>,
    notice: Option<String>,
    /// Sends queries to the thread that talks to this instance.
    fetcher: Sender<TopQuery>,
    unanswered: usize,
}

impl InstanceView {
    fn open(
        number: u64,
        title: String,
        connect: impl Fn() -> Result<Client, Error> + Send + 'static,
        events: Sender<TopEvent>,
    ) -> InstanceView {
        let (fetcher, queries) = mpsc::channel();
        thread::spawn(move || {
            let mut connection = None;
            for query in queries {
                // A failure drops the connection, so the next query reconnects to an instance that has restarted.
                let fetched = connection.take().map_or_else(&connect, Ok).and_then(|mut flux| {
                    let snapshot = Snapshot::fetch(&mut flux, &query)?;
                    connection = Some(flux);
                    Ok(Box::new(snapshot))
                });
                let _ = events.send(TopEvent::Fetched(number, fetched));
            }
        });
        let query = TopQuery::default();
        InstanceView {
            number,
            title,
            query,
            snapshot: None,
            cursor: 0,
            selected: None,
            notice: None,
            fetcher,
            unanswered: 0,
        }
    }

    fn refresh(&mut self) {
        if self.fetcher.send(self.query.clone()).is_ok() {
            self.unanswered += 1;
        }
    }

    fn jobs(&self) -> &[super::row::JobRow] {
        self.snapshot.as_ref().map_or(&[], |snapshot| &snapshot.jobs)
    }

    fn on_fetched(&mut self, fetched: Result<Box<Snapshot>, Error>) {
        self.unanswered -= 1;
        self.notice = None;
        match fetched {
            Ok(snapshot) => self.snapshot = Some(snapshot),
            Err(error) => self.notice = Some(error.to_string()),
        }
        self.move_to(
            self.jobs()
                .iter()
                .position(|row| Some(row.job.id) == self.selected)
                .unwrap_or(self.cursor),
        );
    }

    fn move_to(&mut self, line: usize) {
        self.cursor = line.min(self.jobs().len().saturating_sub(1));
        self.selected = self.jobs().get(self.cursor).map(|row| row.job.id);
    }

    /// Moves to the next or the previous queue. The view of all queues comes before the first.
    fn switch_queue(&mut self, forward: bool) {
        let names = self
            .snapshot
            .iter()
            .flat_map(|snapshot| &snapshot.queues)
            .filter_map(|queue| queue.name.clone());
        let choices: Vec<_> = [None].into_iter().chain(names.map(Some)).collect();
        let place = choices.iter().position(|name| *name == self.query.queue).unwrap_or(0);
        let queue = choices[(place + if forward { 1 } else { choices.len() - 1 }) % choices.len()].clone();
        self.show(TopQuery { queue, ..self.query });
    }

    fn show(&mut self, query: TopQuery) {
        self.query = query;
        self.cursor = 0;
        self.selected = None;
        self.refresh();
    }

    /// The instance under the cursor. Another user's job could name any address, so it is not entered.
    fn chosen_instance(&self) -> Result<(JobId, Uri), &'static str> {
        let row = self.jobs().get(self.cursor).ok_or("there is no job to open")?;
        match row.uri() {
            Some(_) if row.job.userid != myself() => Err("that instance belongs to another user"),
            Some(uri) if row.job.state == State::Run => Ok((row.job.id, uri.nearest())),
            _ => Err("that job is not a running instance"),
        }
    }
}

impl Run for Top {
    fn run(self) -> Result<ExitCode> {
        let uri = self
            .target
            .as_ref()
            .map(|target| target.parse::<Locator>()?.resolve())
            .transpose()?;
        let connect = move || uri.as_ref().map_or_else(Client::connect, Client::connect_to);
        let query = TopQuery {
            queue: self.queue.clone(),
            ended: false,
        };
        let snapshot = Some(Box::new(Snapshot::fetch(&mut connect()?, &query)?));
        let (events, inbox) = mpsc::channel();
        let title = self.target.clone().unwrap_or_else(|| ".".into());
        let first = InstanceView {
            query,
            snapshot,
            ..InstanceView::open(0, title, connect, events.clone())
        };
        let color = self.color.enabled();
        if self.once {
            TopPage::new(&first, terminal_width().unwrap_or(120), color)?.print(&mut io::stdout().lock())?;
            return Ok(ExitCode::SUCCESS);
        }
        let key_events = events.clone();
        let mut screen = Screen::open(color, move |action| _ = key_events.send(TopEvent::Key(action)))?;
        let mut views = vec![first];
        let mut opened = 0;
        let interval = self
            .interval
            .0
            .clamp(SHORTEST_INTERVAL, Duration::from_secs(u32::MAX.into()));
        let mut due = Instant::now() + interval;
        while let Some(view) = views.last_mut() {
            let page = TopPage::new(view, screen.terminal.get_frame().area().width.into(), color)?;
            screen.terminal.draw(|frame| page.render(frame, view.cursor))?;
            let action = match inbox.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(TopEvent::Key(action)) => action,
                Ok(TopEvent::Fetched(number, fetched)) => {
                    if let Some(view) = views.iter_mut().find(|view| view.number == number) {
                        view.on_fetched(fetched);
                    }
                    continue;
                }
                Err(_) => {
                    due = Instant::now() + interval;
                    if view.unanswered == 0 {
                        view.refresh();
                    } else if view.notice.is_none() {
                        view.notice = Some("waiting for the instance".into());
                    }
                    continue;
                }
            };
            match action {
                KeyAction::Open => match view.chosen_instance() {
                    Ok((id, uri)) => {
                        opened += 1;
                        let title = format!("{}/{id}", view.title);
                        let mut inner =
                            InstanceView::open(opened, title, move || Client::connect_to(&uri), events.clone());
                        inner.refresh();
                        views.push(inner);
                    }
                    Err(why) => view.notice = Some(why.into()),
                },
                KeyAction::Back => {
                    views.pop();
                    due = Instant::now();
                }
                KeyAction::Quit => break,
                KeyAction::Suspend => screen.suspend()?,
                KeyAction::Redraw => screen.reset()?,
                KeyAction::Move(lines) => view.move_to(view.cursor.saturating_add_signed(lines)),
                KeyAction::NextQueue => view.switch_queue(true),
                KeyAction::PreviousQueue => view.switch_queue(false),
                KeyAction::ToggleEnded => view.show(TopQuery {
                    ended: !view.query.ended,
                    ..view.query.clone()
                }),
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
