//! A worker process: tasks that use every primitive, and record what they were promised.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, process};

use dlock::{Backend, Client, Runtime};
use dlock_testkit::redis;
use dlock_workload::clock::Time;
use dlock_workload::history::Record;
use dlock_workload::locks::{COUNTER_KEY, Lock, PREFIX};
use dlock_workload::worker::{Environment, Worker, tasks_for};
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};

use crate::clock::now;
use crate::recorder::Recorder;

/// The least that dlock allows, which keeps the pause after a loss of data short.
pub const HORIZON: Duration = Duration::from_secs(10);
/// Tells a process of this program to be a worker, and holds its [`Orders`] as JSON.
pub const ORDERS_VARIABLE: &str = "DLOCK_CHAOS_WORKER";
/// At full speed, twenty workers starve two processors, and timeouts drown the faults.
const SLOWNESS: u32 = 2;
const TIMEOUT: Duration = Duration::from_millis(600);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Orders {
    pub seat: usize,
    pub seed: u64,
    pub urls: Vec<String>,
    /// Where the counter is kept, which only a quorum needs.
    pub store_url: Option<String>,
    pub lease: Duration,
    pub replicas: Option<u32>,
    /// Locks shared with Redisson are refused on a server that evicts.
    pub evicts: bool,
    pub history: PathBuf,
    /// The latest ticket, for any worker to resume.
    pub ticket: PathBuf,
}

const TOKEN_FENCE: &str = "
    if tonumber(ARGV[1]) < tonumber(redis.call('HGET', KEYS[1], 'token') or 0) then return nil end
    redis.call('HSET', KEYS[1], 'token', ARGV[1])
    if ARGV[2] then redis.call('HSET', KEYS[1], 'value', ARGV[2]) end
    return redis.call('HGET', KEYS[1], 'value') or 0";

struct Machine {
    runtime: Runtime,
    recorder: Arc<Recorder>,
    ticket: PathBuf,
    store: Option<Mutex<redis::Connection>>,
}

impl Environment for Machine {
    fn now(&self) -> Time {
        now()
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        sleep(self.runtime, duration).boxed()
    }

    fn record(&self, record: Record) {
        self.recorder.write(&record);
    }

    fn post_ticket(&self, ticket: String) {
        // Renamed into place, so that nobody reads half of it.
        let draft = self.ticket.with_extension(process::id().to_string());
        let posted = fs::write(&draft, ticket).and(fs::rename(&draft, &self.ticket));
        posted.expect("the run's directory can be written");
    }

    fn posted_ticket(&self) -> Option<String> {
        fs::read_to_string(&self.ticket).ok()
    }

    /// It blocks the executor, which dlock has to put up with.
    fn pass_token_fence(&self, token: u64, new: Option<u64>) -> Option<u64> {
        let store = self.store.as_ref().expect("a quorum has a store");
        let mut call = redis::cmd("EVAL");
        call.arg((TOKEN_FENCE, 1, COUNTER_KEY, token)).arg(new);
        call.query(&mut store.lock().expect("no task has panicked"))
            .expect("no fault strikes the store")
    }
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
    let wanted = Lock::all(client.is_quorum()).flat_map(|lock| vec![lock; tasks_for(lock)]);
    let wanted: Vec<_> = wanted.filter(|it| !orders.evicts || !it.is_foreign()).collect();
    let store =
        orders.store_url.map(|url| redis::Client::open(url)?.get_connection()).transpose()?;
    let machine =
        Machine { runtime, recorder, ticket: orders.ticket, store: store.map(Mutex::new) };
    let worker = Worker::new(client, machine, SLOWNESS);

    let mut random = fastrand::Rng::with_seed(orders.seed);
    let (running, all_ended) = std::sync::mpsc::channel::<()>();
    for &lock in &wanted {
        let (task, running) = (worker.task(lock, random.fork()), running.clone());
        let work = async move {
            task.await;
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
    worker.finish(&wanted);
    let _ = all_ended.recv();
    println!("finished");
    input.next();
    Ok(())
}

pub fn builder_for(urls: &[String]) -> dlock::Builder {
    let builder = match urls {
        [url] => dlock::builder(url.as_str()),
        urls => dlock::quorum(urls.iter().map(String::as_str)),
    };
    builder.prefix(PREFIX)
}

/// Keeps trying, since a worker may start in the middle of a fault.
async fn connect(orders: &Orders) -> dlock::Result<Client> {
    let (backend, runtime) = cell(orders.seat);
    let builder = builder_for(&orders.urls).backend(backend).runtime(runtime);
    let builder = builder.lease(orders.lease).horizon(HORIZON);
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
        recorder.write(&Record::Failed { at: now(), cause: panic.to_string() });
    }));
}
