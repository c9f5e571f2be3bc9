// SPDX-License-Identifier: MPL-2.0
//! `flux top`: what each key does, and when the view is fetched and drawn.
//!
//! Each instance is asked by a thread of its own, so one that hangs freezes neither the keys nor the way out.

mod draw;
mod screen;
mod snapshot;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferroflux_client::{Client, Error, Locator, Uri};
use ferroflux_format::JobId;
use ferroflux_format::duration::Fsd;
use ferroflux_job::State;
use screen::{Key, Screen};
use snapshot::{Query, Snapshot};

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

enum Event {
    Key(Key),
    /// What the view with this number asked for.
    Fetched(u64, Result<Box<Snapshot>, Error>),
}

/// The view of one instance.
struct View {
    number: u64,
    /// The way to it from the first.
    title: String,
    query: Query,
    snapshot: Option<Box<Snapshot>>,
    /// The cursor follows its job, and keeps its place when that goes.
    cursor: (usize, Option<JobId>),
    notice: Option<String>,
    asker: Sender<Query>,
    unanswered: usize,
}

impl View {
    fn open(
        number: u64,
        title: String,
        connect: impl Fn() -> Result<Client, Error> + Send + 'static,
        events: Sender<Event>,
    ) -> View {
        let (asker, queries) = mpsc::channel();
        thread::spawn(move || {
            let mut connection = None;
            for query in queries {
                // After a failure it connects afresh, and so outlasts a restart.
                let fetched = connection.take().map_or_else(&connect, Ok).and_then(|mut flux| {
                    let snapshot = Snapshot::fetch(&mut flux, &query)?;
                    connection = Some(flux);
                    Ok(Box::new(snapshot))
                });
                let _ = events.send(Event::Fetched(number, fetched));
            }
        });
        let (query, cursor) = Default::default();
        View { number, title, query, snapshot: None, cursor, notice: None, asker, unanswered: 0 }
    }

    fn ask(&mut self) {
        self.unanswered += usize::from(self.asker.send(self.query.clone()).is_ok());
    }

    fn jobs(&self) -> &[super::row::JobRow] {
        self.snapshot.as_ref().map_or(&[], |snapshot| &snapshot.jobs)
    }

    fn take(&mut self, fetched: Result<Box<Snapshot>, Error>) {
        self.unanswered -= 1;
        self.notice = fetched.map(|snapshot| self.snapshot = Some(snapshot)).err().map(|error| error.to_string());
        let (place, id) = self.cursor;
        self.move_to(self.jobs().iter().position(|row| Some(row.job.id) == id).unwrap_or(place));
    }

    fn move_to(&mut self, place: usize) {
        let place = place.min(self.jobs().len().saturating_sub(1));
        self.cursor = (place, self.jobs().get(place).map(|row| row.job.id));
    }

    /// Moves to the next queue or the one before. All of them together come first.
    fn turn_queue(&mut self, forward: bool) {
        let names = self.snapshot.iter().flat_map(|snapshot| &snapshot.queues).filter_map(|queue| queue.name.clone());
        let choices: Vec<_> = [None].into_iter().chain(names.map(Some)).collect();
        let place = choices.iter().position(|name| *name == self.query.queue).unwrap_or(0);
        let queue = choices[(place + if forward { 1 } else { choices.len() - 1 }) % choices.len()].clone();
        self.show(Query { queue, ..self.query });
    }

    fn show(&mut self, query: Query) {
        (self.query, self.cursor) = (query, Default::default());
        self.ask();
    }

    /// The instance under the cursor. Another user's job could name any address, so it is not entered.
    fn chosen_instance(&self) -> Result<(JobId, Uri), &'static str> {
        let row = self.jobs().get(self.cursor.0).ok_or("there is no job to open")?;
        match row.uri() {
            Some(_) if row.job.userid != myself() => Err("that instance belongs to another user"),
            Some(uri) if row.job.state == State::Run => Ok((row.job.id, uri.nearest())),
            _ => Err("that job is not a running instance"),
        }
    }
}

impl Run for Top {
    fn run(self) -> Result<ExitCode> {
        let uri = self.target.as_ref().map(|target| target.parse::<Locator>()?.resolve()).transpose()?;
        let connect = move || uri.as_ref().map_or_else(Client::connect, Client::connect_to);
        let query = Query { queue: self.queue.clone(), ended: false };
        let snapshot = Some(Box::new(Snapshot::fetch(&mut connect()?, &query)?));
        let (events, inbox) = mpsc::channel();
        let title = self.target.clone().unwrap_or_else(|| ".".into());
        let first = View { query, snapshot, ..View::open(0, title, connect, events.clone()) };
        if self.once {
            let lines = draw::frame(&first, terminal_width().unwrap_or(120), None, self.color.enabled())?;
            writeln!(io::stdout(), "{}", lines.join("\n"))?;
            return Ok(ExitCode::SUCCESS);
        }
        ensure!(Screen::is_possible(), "this needs a terminal; --once prints the view without one");
        let key_events = events.clone();
        screen::read_keys(move |key| key_events.send(Event::Key(key)).is_ok())?;
        let (mut screen, mut views, mut opened) = (Screen::enter()?, vec![first], 0);
        let interval = self.interval.0.clamp(SHORTEST_INTERVAL, Duration::from_secs(u32::MAX.into()));
        let mut due = Instant::now() + interval;
        while let Some(view) = views.last_mut() {
            let (width, height) = screen.size();
            screen.show(&draw::frame(view, width, Some(height), self.color.enabled())?)?;
            match inbox.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(Event::Fetched(number, fetched)) => {
                    if let Some(view) = views.iter_mut().find(|view| view.number == number) {
                        view.take(fetched);
                    }
                }
                Ok(Event::Key(Key::Open)) => match view.chosen_instance() {
                    Ok((id, uri)) => {
                        opened += 1;
                        let title = format!("{}/{id}", view.title);
                        let mut inner = View::open(opened, title, move || Client::connect_to(&uri), events.clone());
                        inner.ask();
                        views.push(inner);
                    }
                    Err(why) => view.notice = Some(why.into()),
                },
                Ok(Event::Key(Key::Back)) => {
                    views.pop();
                    due = Instant::now();
                }
                Ok(Event::Key(Key::Quit)) => break,
                Ok(Event::Key(Key::Suspend)) => screen = screen.suspend()?,
                Ok(Event::Key(Key::Redraw)) => screen.forget(),
                Ok(Event::Key(Key::Move(lines))) => view.move_to(view.cursor.0.saturating_add_signed(lines)),
                Ok(Event::Key(Key::Queue { forward })) => view.turn_queue(forward),
                Ok(Event::Key(Key::Ended)) => view.show(Query { ended: !view.query.ended, ..view.query.clone() }),
                Err(_) => {
                    due = Instant::now() + interval;
                    match view.unanswered {
                        0 => view.ask(),
                        _ => view.notice = view.notice.take().or_else(|| Some("waiting for the instance".into())),
                    }
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
