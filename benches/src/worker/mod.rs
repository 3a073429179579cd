//! The worker process of every Rust contender.

mod cycle;
mod dlock;
mod limits;
mod rlock;
mod rslock;
mod store;

use std::io::{self, BufWriter, Write};
use std::{process, thread};

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedReceiver};
use futures::future::try_join_all;
use serde::Serialize;

pub use self::dlock::connect as connect_dlock;
use crate::executor::Executor;
use crate::memory::resident_bytes;
use crate::protocol::{Connect, Hold, Library, Request, Target};

/// Serve the harness on standard input and output
#[derive(clap::Args)]
pub struct Options {
    executor: Executor,
    threads: usize,
}

/// One client of a lock library.
trait Locks: Clone + Send + Sync + 'static {
    type Guard: Send + 'static;

    async fn connect(request: &Connect, executor: Executor) -> Result<Self>;

    fn acquire(
        &self,
        target: &Target,
        writes: bool,
    ) -> impl Future<Output = Result<Self::Guard>> + Send;

    fn release(&self, guard: Self::Guard) -> impl Future<Output = Result<()>> + Send;

    /// Takes the lock, and reads the number at `key`.
    fn acquire_reading(
        &self,
        _target: &Target,
        _key: &str,
    ) -> impl Future<Output = Result<(Self::Guard, i64)>> + Send {
        async { bail!("only dlock reads with its grant") }
    }

    fn commit(
        &self,
        _guard: Self::Guard,
        _key: &str,
        _value: i64,
    ) -> impl Future<Output = Result<()>> + Send {
        async { bail!("only dlock writes with its release") }
    }

    fn is_held(_guard: &Self::Guard) -> bool {
        true
    }

    async fn try_acquire(&self, _target: &Target) -> Result<Option<Self::Guard>> {
        bail!("this library is not set up to try a lock")
    }

    /// Adds one to a crowd, which stays for as long as the guard or the process does.
    async fn join_crowd(&self, _target: &Target) -> Result<Self::Guard> {
        bail!("this library is not set up to form a crowd")
    }
}

type Requests = UnboundedReceiver<Request>;

/// Serves requests until the input ends.
pub fn run(options: Options) -> Result<()> {
    let executor = options.executor;
    let mut requests = read_requests();
    executor.block_on(options.threads, async {
        let Some(Request::Connect(request)) = requests.next().await else {
            bail!("the first request must be to connect");
        };
        match request.library {
            Library::DlockRedisRs | Library::DlockFred | Library::DlockUnconfirmed => {
                serve::<dlock::Dlock>(request, executor, requests).await
            }
            Library::Rslock => serve::<rslock::Rslock>(request, executor, requests).await,
            Library::Rlock => serve::<rlock::Rlock>(request, executor, requests).await,
            Library::RoundTrip => serve::<limits::RoundTrip>(request, executor, requests).await,
            Library::NoLock => serve::<limits::NoLock>(request, executor, requests).await,
            other => bail!("{other:?} is not a Rust library"),
        }
    })
}

/// Reads on a thread of its own, so that a one-thread runtime goes on renewing between requests.
fn read_requests() -> Requests {
    let (sender, requests) = mpsc::unbounded();
    thread::spawn(move || {
        for request in serde_json::Deserializer::from_reader(io::stdin()).into_iter() {
            let _ = sender.unbounded_send(or_exit(request.map_err(Into::into)));
        }
        // Tasks may still wait, and a peer may never serve them.
        process::exit(0);
    });
    requests
}

async fn serve<L: Locks>(
    connect: Connect,
    executor: Executor,
    mut requests: Requests,
) -> Result<()> {
    let clients =
        try_join_all((0..connect.clients).map(|_| L::connect(&connect, executor))).await?;
    let (mut guards, mut shares) = (Vec::new(), Vec::new());
    reply(())?;
    while let Some(request) = requests.next().await {
        match request {
            Request::Cycle(cycle) => {
                let run = cycle::start(&clients, connect.endpoints.store, cycle, executor).await?;
                reply(())?;
                reply(run.timeline().await)?;
            }
            Request::Hold(request) => {
                let before = resident_bytes(process::id());
                shares = hold(&clients[0], request, executor).await?;
                reply(resident_bytes(process::id()).saturating_sub(before))?;
            }
            Request::CountLost => {
                reply(shares.iter().flatten().filter(|guard| !L::is_held(guard)).count())?;
            }
            Request::Crowd { target, size } => {
                for client in clients.iter().cycle().take(size) {
                    guards.push(client.join_crowd(&target).await?);
                }
                reply(())?;
            }
            Request::Lock { target } => {
                guards.push(clients[0].acquire(&target, true).await?);
                reply(())?;
            }
            Request::TryLock { target } => {
                let guard = clients[0].try_acquire(&target).await?;
                reply(guard.is_some())?;
                guards.extend(guard);
            }
            Request::Unlock => {
                clients[0].release(guards.pop().context("nothing is held")?).await?;
                reply(())?;
            }
            Request::Connect(_) | Request::Disconnect => bail!("a Rust worker connects only once"),
        }
    }
    Ok(())
}

/// The guards stay as each task gathered them: a copy would count as the library's memory.
async fn hold<L: Locks>(
    client: &L,
    request: Hold,
    executor: Executor,
) -> Result<Vec<Vec<L::Guard>>> {
    let shares = (0..request.tasks).map(|task| {
        let (client, request) = (client.clone(), request.clone());
        executor.spawn(async move {
            let indices = (task..request.locks).step_by(request.tasks);
            let mut guards = Vec::with_capacity(indices.len());
            for index in indices {
                guards.push(client.acquire(&request.target.child(index), true).await?);
            }
            Ok(guards)
        })
    });
    try_join_all(shares).await
}

fn reply(value: impl Serialize) -> Result<()> {
    let mut output = BufWriter::new(io::stdout().lock());
    serde_json::to_writer(&mut output, &value)?;
    writeln!(output)?;
    Ok(output.flush()?)
}

/// For tasks that nothing awaits. The harness reports the exit as a failed run.
fn or_exit<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        eprintln!("{error:#}");
        process::exit(1)
    })
}
