// SPDX-License-Identifier: MPL-2.0
//! The terminal under `flux top`: entering and restoring it, and the keys and signals that come from it.

use std::io::{self, IsTerminal};
use std::mem::ManuallyDrop;
use std::{panic, thread};

use anyhow::{Result, ensure};
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::crossterm::{cursor, execute, style, terminal};
use ratatui::layout::Rect;
use ratatui::prelude::CrosstermBackend;
use ratatui::{DefaultTerminal, Terminal, TerminalOptions, Viewport};
use signal_hook::iterator::Signals;

use crate::submit::attach::terminal::is_in_background;

const PAGE: isize = 15;

/// The meaning of a key or a signal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyAction {
    /// Move the cursor down by this many jobs.
    Move(isize),
    NextQueue,
    PreviousQueue,
    ToggleEnded,
    Open,
    Back,
    Quit,
    Suspend,
    Redraw,
}

fn action_of(key: KeyEvent) -> Option<KeyAction> {
    if key.modifiers.contains(KeyModifiers::CONTROL) && key.code.as_char().is_some() {
        return match key.code.as_char()? {
            'c' | 'd' => Some(KeyAction::Quit),
            'z' => Some(KeyAction::Suspend),
            'l' => Some(KeyAction::Redraw),
            // A line feed, which some terminals send for Enter.
            'j' => Some(KeyAction::Open),
            _ => None,
        };
    }
    Some(match key.code {
        KeyCode::Char('j') | KeyCode::Down => KeyAction::Move(1),
        KeyCode::Char('k') | KeyCode::Up => KeyAction::Move(-1),
        KeyCode::Char(' ') | KeyCode::PageDown => KeyAction::Move(PAGE),
        KeyCode::PageUp => KeyAction::Move(-PAGE),
        KeyCode::Char('G') | KeyCode::End => KeyAction::Move(isize::MAX),
        KeyCode::Char('g') | KeyCode::Home => KeyAction::Move(isize::MIN),
        KeyCode::Char('l') | KeyCode::Right => KeyAction::NextQueue,
        KeyCode::Char('h') | KeyCode::Left => KeyAction::PreviousQueue,
        KeyCode::Char('d') => KeyAction::ToggleEnded,
        KeyCode::Enter => KeyAction::Open,
        KeyCode::Char('q') => KeyAction::Back,
        _ => return None,
    })
}

/// The terminal in raw mode, on its alternate screen. Dropping this restores it, and so does a panic.
pub struct Screen {
    /// Never dropped: ratatui's destructor reports errors with `eprintln!`, which panics if the terminal has hung up.
    pub terminal: ManuallyDrop<DefaultTerminal>,
}

impl Screen {
    /// Takes over the terminal, and starts threads that call `send` for each key and each terminating signal.
    pub fn open(color: bool, send: impl Fn(KeyAction) + Clone + Send + 'static) -> Result<Screen> {
        let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        let is_terminal = io::stdin().is_terminal() && io::stdout().is_terminal() && !is_dumb;
        ensure!(is_terminal, "this needs a terminal; --once prints the view without one");
        ensure!(
            !is_in_background(),
            "this can't run in the background; --once prints the view without the terminal"
        );
        // crossterm obeys NO_COLOR by itself, but --color overrides that.
        style::force_color_output(color);

        // Signals are caught before the terminal is changed, so that none can leave it in raw mode.
        let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
        let send_signal = send.clone();
        thread::spawn(move || {
            for _ in signals.forever() {
                send_signal(KeyAction::Quit);
            }
        });
        let report_panic = panic::take_hook();
        panic::set_hook(Box::new(move |cause| {
            restore();
            report_panic(cause);
        }));

        let options = TerminalOptions {
            viewport: Viewport::Fixed(Rect::ZERO),
        };
        let terminal = Terminal::with_options(CrosstermBackend::new(io::stdout()), options)?;
        let mut screen = Screen {
            terminal: ManuallyDrop::new(terminal),
        };
        screen.enter()?;
        thread::spawn(move || {
            while let Ok(event) = event::read() {
                if let Event::Resize(..) = event {
                    send(KeyAction::Redraw);
                } else if let Some(action) = event.as_key_press_event().and_then(action_of) {
                    send(action);
                }
            }
            send(KeyAction::Quit);
        });
        Ok(screen)
    }

    /// Clears the screen and adopts its present size. A terminal that reports no size, such as a serial line, is taken
    /// to be 80 by 24.
    pub fn reset(&mut self) -> io::Result<()> {
        let (width, height) = terminal::size()
            .ok()
            .filter(|&(width, height)| width > 0 && height > 0)
            .unwrap_or((80, 24));
        self.terminal.resize(Rect::new(0, 0, width, height))
    }

    /// Restores the terminal and stops this process, until it is in the foreground again.
    pub fn suspend(&mut self) -> io::Result<()> {
        restore();
        signal_hook::low_level::raise(libc::SIGTSTP)?;
        // In the background this stops the process again, until the shell gives it the terminal.
        rustix::termios::tcdrain(io::stdout())?;
        self.enter()
    }

    fn enter(&mut self) -> io::Result<()> {
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), terminal::EnterAlternateScreen)?;
        self.reset()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}

/// Errors are ignored, since they mean that the terminal is gone.
fn restore() {
    let _ = execute!(io::stdout(), cursor::Show, terminal::LeaveAlternateScreen);
    let _ = terminal::disable_raw_mode();
}
