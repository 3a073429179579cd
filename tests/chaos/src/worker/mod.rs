//! A worker process: tasks that use every primitive, and record what they were promised.

mod counter;
mod jobs;
mod span;
mod task;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use dlock::{Backend, Client, Runtime};
use dlock_testkit::Topology;
use serde::{Deserialize, Serialize};

use self::counter::Counter;
use self::task::Task;
use crate::clock::Time;
use crate::history::{Record, Recorder};
use crate::locks::{LEASE, Lock, PREFIX};

/// Tells a process of this program to be a worker, and holds its [`Orders`] as JSON.
pub const ORDERS_VARIABLE: &str = "DLOCK_CHAOS_WORKER";
const TIMEOUT: Duration = Duration::from_millis(600);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Orders {
    pub seat: usize,
    pub seed: u64,
    pub urls: Vec<String>,
    /// Where the counter is kept, which only a quorum needs.
    pub store_url: Option<String>,
    pub replicas: Option<u32>,
    pub history: PathBuf,
    /// The latest ticket, for any worker to resume.
    pub ticket: PathBuf,
}

/// What the tasks of one process share.
struct Shared {
    client: Client,
    runtime: Runtime,
    recorder: Arc<Recorder>,
    counter: Counter,
    ticket: PathBuf,
    last_span: AtomicU32,
    is_finishing: AtomicBool,
}

/// The backend and the runtime of the worker in this seat.
pub fn cell(seat: usize) -> (Backend, Runtime) {
    let backends = Backend::ALL.len();
    (Backend::ALL[seat % backends], Runtime::ALL[seat / backends % Runtime::ALL.len()])
}

/// Works until a line comes on standard input, and then has each task take its lock once more. It
/// prints a line once it is connected and once it has finished. It stays connected until its input
/// ends, so that a leak stays in sight.
pub fn run(orders: Orders) -> anyhow::Result<()> {
    let recorder = Arc::new(Recorder::open(&orders.history)?);
    record_panics(recorder.clone());
    let tokio =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let (_, runtime) = cell(orders.seat);
    let client = match runtime {
        Runtime::Tokio => tokio.block_on(connect(&orders)),
        _ => async_std::task::block_on(connect(&orders)),
    }?;
    let topology = if client.is_quorum() { Topology::Quorum } else { Topology::Single };
    let shared = Arc::new(Shared {
        client,
        runtime,
        recorder,
        counter: Counter::new(orders.store_url.as_deref())?,
        ticket: orders.ticket,
        last_span: AtomicU32::new(0),
        is_finishing: AtomicBool::new(false),
    });

    let mut random = fastrand::Rng::with_seed(orders.seed);
    let wanted = Lock::all_on(topology).flat_map(|lock| vec![lock; jobs::tasks_for(lock)]);
    let wanted: Vec<_> = wanted.collect();
    let (running, all_ended) = std::sync::mpsc::channel::<()>();
    for &lock in &wanted {
        let (task, running) = (Task::new(shared.clone(), lock, random.fork()), running.clone());
        let work = async move {
            task.run().await;
            drop(running);
        };
        match runtime {
            Runtime::Tokio => drop(tokio.spawn(work)),
            _ => drop(async_std::task::spawn(work)),
        }
    }
    drop(running);

    println!("connected");
    let mut input = std::io::stdin().lines();
    input.next();
    wanted.iter().for_each(|&lock| shared.recorder.write(&Record::Waiting(lock)));
    shared.is_finishing.store(true, SeqCst);
    let _ = all_ended.recv();
    println!("finished");
    input.next();
    Ok(())
}

/// Keeps trying, since a worker may start in the middle of a fault.
async fn connect(orders: &Orders) -> dlock::Result<Client> {
    let (backend, runtime) = cell(orders.seat);
    let builder = match &orders.urls[..] {
        [url] => dlock::builder(url.as_str()),
        urls => dlock::quorum(urls.iter().map(String::as_str)),
    };
    let builder = builder.backend(backend).runtime(runtime).prefix(PREFIX).lease(LEASE);
    let mut builder = builder.connect_timeout(TIMEOUT).response_timeout(TIMEOUT);
    if let Some(replicas) = orders.replicas {
        builder = builder.replicas(replicas);
    }
    loop {
        match builder.clone().connect().await {
            Err(error) if error.is_transient() => sleep(runtime, TIMEOUT / 8).await,
            outcome => return outcome,
        }
    }
}

async fn sleep(runtime: Runtime, duration: Duration) {
    match runtime {
        Runtime::Tokio => tokio::time::sleep(duration).await,
        _ => async_std::task::sleep(duration).await,
    }
}

/// A runtime would swallow the panic of a task, dlock's own included.
fn record_panics(recorder: Arc<Recorder>) {
    std::panic::set_hook(Box::new(move |panic| {
        recorder.write(&Record::Failed { at: Time::now(), cause: panic.to_string() });
    }));
}
