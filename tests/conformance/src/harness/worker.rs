//! A client in a process of its own, to kill or pause: this program again, taking orders in lines.

use std::ops::Deref;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context as _, Result, bail};
use dlock::{OnceStart, Write};
use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::context::Context;
use super::primitive::{Hold, Primitive};
use super::waiting::PATIENCE;

/// The variable that makes this program a worker, and holds its [`Setup`].
const SETUP: &str = "DLOCK_CONFORMANCE_WORKER";

#[derive(Serialize, Deserialize)]
struct Setup {
    backend: String,
    runtime: String,
    topology: String,
    urls: Vec<String>,
    prefix: String,
    lease: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Takes a hold, on which later orders act.
    Acquire(Primitive, String),
    Resume(String),
    /// Starts this many waiters, and leaves them waiting.
    Queue(Primitive, String, usize),
    /// Starts a once, and never finishes it.
    StartOnce(String),
    IsHeld,
    /// Sets a key by a fenced write.
    Set(String, String),
    Release,
    /// Returns from `main`, which drops the hold and the runtime.
    Return,
    /// Drops the hold, and exits with no unwinding.
    Exit,
    /// Tells the wall clock, in seconds.
    Clock,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Number(u64),
    Lost,
    Failed(String),
}

pub struct Worker(dlock_testkit::Worker);

impl Context {
    pub fn worker(&self) -> Result<Worker> {
        self.worker_with(&[])
    }

    pub fn worker_with(&self, environment: &[(&str, &str)]) -> Result<Worker> {
        let setup = Setup {
            backend: self.cell.backend.to_string(),
            runtime: self.cell.runtime.to_string(),
            topology: self.topology.to_string(),
            urls: self.urls(),
            prefix: self.prefix.clone(),
            lease: self.lease,
        };
        let mut command = Command::new(env::current_exe()?);
        command.env(SETUP, serde_json::to_string(&setup)?).envs(environment.iter().copied());
        Ok(Worker(dlock_testkit::Worker::spawn(&mut command)?))
    }
}

impl Worker {
    pub fn tell(&self, order: Order) -> Result<()> {
        Ok(self.write_line(&serde_json::to_string(&order)?)?)
    }

    pub fn reply(&self) -> Result<Reply> {
        Ok(serde_json::from_str(&self.read_line(PATIENCE)?)?)
    }

    pub fn ask(&self, order: Order) -> Result<Reply> {
        self.tell(order).and_then(|()| self.reply())
    }

    pub fn ask_number(&self, order: Order) -> Result<u64> {
        match self.ask(order)? {
            Reply::Number(number) => Ok(number),
            other => bail!("the worker replied {other:?}"),
        }
    }

    /// Returns the token.
    pub fn acquire(&self, primitive: Primitive, name: &str) -> Result<u64> {
        self.ask_number(Order::Acquire(primitive, name.into()))
    }
}

impl Deref for Worker {
    type Target = dlock_testkit::Worker;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

pub(super) fn run_if_asked() -> Option<ExitCode> {
    let outcome = run(&env::var(SETUP).ok()?).inspect_err(|error| eprintln!("worker: {error:?}"));
    Some(if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run(setup: &str) -> Result<()> {
    let Setup { backend, runtime, topology, urls, prefix, lease } = serde_json::from_str(setup)?;
    let cell = Cell { backend: backend.parse()?, runtime: runtime.parse()?, is_in_memory: false };
    let mut cx = Context::new(cell, topology.parse()?).with_urls(urls).with_lease(lease);
    cx.prefix = prefix;
    cell.block_on(async {
        let (locks, mut hold) = (cx.connect().await?, None);
        for line in io::stdin().lines() {
            let reply = match serde_json::from_str(&line?)? {
                Order::Return => break,
                order => obey(&cx, &locks, &mut hold, order).await,
            };
            let reply = reply.unwrap_or_else(|error| match error.downcast_ref() {
                Some(dlock::Error::Lost(_)) => Reply::Lost,
                _ => Reply::Failed(error.to_string()),
            });
            println!("{}", serde_json::to_string(&reply)?);
        }
        Ok(())
    })
}

async fn obey(
    cx: &Context,
    locks: &dlock::Client,
    hold: &mut Option<Hold>,
    order: Order,
) -> Result<Reply> {
    const NO_HOLD: &str = "there is no hold";
    match order {
        Order::Acquire(primitive, name) => {
            let taken = primitive.on(locks, &name).acquire().await?;
            return Ok(Reply::Number(hold.insert(taken).token()));
        }
        Order::Resume(ticket) => {
            let resumed = Hold::Guard(locks.resume(ticket).await?);
            return Ok(Reply::Number(hold.insert(resumed).token()));
        }
        Order::Queue(primitive, name, count) => {
            (0..count).for_each(|_| cx.spawn(primitive.on(locks, &name).acquire()).forget());
        }
        Order::StartOnce(key) => match locks.once(key, PATIENCE).start().await? {
            OnceStart::Yours(run) => std::mem::forget(run),
            other => bail!("{other:?}"),
        },
        Order::IsHeld if !hold.as_ref().context(NO_HOLD)?.is_held() => return Ok(Reply::Lost),
        Order::IsHeld | Order::Return => {}
        Order::Set(key, value) => {
            let write = Write::command("SET").key(key).arg(value);
            hold.as_ref().context(NO_HOLD)?.fenced(write).await?;
        }
        Order::Release => hold.take().context(NO_HOLD)?.release().await?,
        Order::Exit => {
            *hold = None;
            std::process::exit(0);
        }
        Order::Clock => return Ok(Reply::Number(std::time::UNIX_EPOCH.elapsed()?.as_secs())),
    }
    Ok(Reply::Done)
}
