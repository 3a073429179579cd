//! `dlock top`

mod view;

use std::io::{self, IsTerminal};
use std::pin::pin;
use std::thread;
use std::time::{Duration, Instant};

use dlock::Client;
use futures::{StreamExt, stream};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::sleep;

use self::view::{Scan, View};
use crate::connection::Connection;
use crate::process::signals::{ENDING, Signals};
use crate::{duration, exit};

/// After a scan comes a pause of at least so many times its length, to spare a large server.
const REST_FACTOR: u32 = 3;
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "Press q to quit.\n\nExample:\n  dlock top 'stock:*'")]
pub struct Top {
    /// Only names that match this glob
    #[arg(default_value = "*")]
    pattern: String,
    /// The pause between updates; longer if there are very many locks
    #[arg(short = 'd', long, value_name = "DURATION", value_parser = duration::parse)]
    #[arg(default_value = "1s")]
    interval: Duration,
}

impl Top {
    pub async fn execute(self, connection: &Connection) -> anyhow::Result<u8> {
        if !io::stdout().is_terminal() {
            return Err(exit::bad_usage("top needs a terminal; for a script there is `dlock ls`"));
        }
        let locks = super::connect_to_look(connection).await?;
        let mut signals = Signals::catch(&ENDING)?;
        let mut terminal = ratatui::try_init()?;
        let shown = signals.interrupt(self.show(&locks, &mut terminal)).await;
        // Both fail on a terminal that has hung up, and dropping it would then panic.
        let _ = (terminal.show_cursor(), ratatui::try_restore());
        std::mem::forget(terminal);
        shown??;
        Ok(exit::SUCCESS)
    }

    async fn show(&self, locks: &Client, terminal: &mut DefaultTerminal) -> io::Result<()> {
        let mut scans = pin!(stream::unfold(Duration::ZERO, |pause| async move {
            sleep(pause).await;
            let started = Instant::now();
            let statuses = locks.list_if(&self.pattern, |it| !super::describe::is_record(it)).await;
            let rest =
                statuses.as_ref().map_or(Duration::ZERO, |_| started.elapsed() * REST_FACTOR);
            let pause = self.interval.max(SHORTEST_PAUSE).max(rest);
            Some((statuses.map(|statuses| Scan::new(statuses, pause + started.elapsed())), pause))
        }));
        let (mut view, mut events) = (View::default(), read_events());
        loop {
            terminal.draw(|frame| view.draw(frame))?;
            tokio::select! {
                Some(scan) = scans.next() => view.update(scan),
                event = events.recv() => if event.as_ref().is_none_or(is_quit) {
                    return Ok(());
                },
            }
        }
    }
}

fn read_events() -> UnboundedReceiver<Event> {
    let (sender, events) = unbounded_channel();
    thread::spawn(move || while event::read().is_ok_and(|event| sender.send(event).is_ok()) {});
    events
}

fn is_quit(event: &Event) -> bool {
    let Event::Key(key) = event else { return false };
    matches!(key.code, KeyCode::Char('q' | 'Q') | KeyCode::Esc)
        || (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL)
}
