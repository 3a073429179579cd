//! The clients' processes: workers that run the shared workload, and a bystander that times it all.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use dlock::extend::Runtime;
use dlock::{Builder, Client};
use dlock_workload::clock::{Time, some_millis};
use dlock_workload::history::{Log, Record};
use dlock_workload::locks::{Lock, PREFIX};
use dlock_workload::worker::{Environment, Worker};
use futures::FutureExt;
use futures::future::{BoxFuture, join, join_all};
use parking_lot::Mutex;

use crate::backend::SimulatedBackend;
use crate::executor::{Executor, SimulatedRuntime, Thread};
use crate::plan::{Kind, Plan, Topology};
use crate::world::{ADDRESS, BYSTANDER, Host, SERVICE, World, ip_of};

/// Clocks run this much too fast or too slow at most. dlock allows for 1%.
const DRIFT: f64 = 0.009;
const PROBE_EVERY: Duration = Duration::from_millis(500);
const SHORT_LIFE_MS: Range<u64> = 500..8000;

/// What the clients write down, and share outside the servers.
#[derive(Default)]
pub struct Notebook {
    pub logs: Vec<Log>,
    /// For each seat, whether its present process has been served a last time.
    pub has_finished: [bool; BYSTANDER],
    /// From when to when the bystander waited for a lock that was free.
    pub waits: Vec<(Time, Time)>,
    /// When it lost a lock that it meant to keep.
    pub losses: Vec<Time>,
    ticket: Option<String>,
    /// The highest token that the counter has seen, and its value.
    counter: (u64, u64),
}

struct Process {
    runtime: SimulatedRuntime,
    notebook: Arc<Mutex<Notebook>>,
    log: usize,
}

impl Environment for Process {
    fn now(&self) -> Time {
        self.runtime.executor.now()
    }

    fn true_length(&self, duration: Duration) -> Duration {
        duration.div_f64(self.runtime.clock_rate)
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.runtime.executor.sleep(duration)
    }

    fn record(&self, record: Record) {
        // A process that has crashed still drops its guards, but that is not what happened.
        if self.runtime.executor.world.lock().can_run(self.runtime.thread) {
            self.notebook.lock().logs[self.log].records.push(record);
        }
    }

    fn post_ticket(&self, ticket: String) {
        self.notebook.lock().ticket = Some(ticket);
    }

    fn posted_ticket(&self) -> Option<String> {
        self.notebook.lock().ticket.clone()
    }

    fn pass_token_fence(&self, token: u64, new: Option<u64>) -> Option<u64> {
        let (highest, value) = &mut self.notebook.lock().counter;
        (token >= *highest).then(|| {
            (*highest, *value) = (token, new.unwrap_or(*value));
            *value
        })
    }
}

/// Starts the present run of the process on `host`.
pub fn start(
    executor: &Arc<Executor>,
    plan: &Arc<Plan>,
    notebook: &Arc<Mutex<Notebook>>,
    host: Host,
) {
    let thread =
        Thread { host, run: executor.world.lock().processes[host].run, is_watchdog: false };
    let clock_rate = 1.0 + DRIFT * (2.0 * executor.fork_random().f64() - 1.0);
    let runtime = SimulatedRuntime { executor: executor.clone(), thread, clock_rate };
    let (notebook, plan) = (notebook.clone(), plan.clone());
    let main = async move {
        loop {
            let log = notebook.lock().logs.len();
            notebook.lock().logs.push(Log { seat: host, records: Vec::new() });
            let process = Process { runtime: runtime.clone(), notebook: notebook.clone(), log };
            let client = process.connect(&plan).await;
            if host == BYSTANDER {
                process.stand_by(client, &plan).await
            } else {
                process.work(client, &plan).await
            }
        }
    };
    executor.spawn(thread, main.boxed());
}

/// For a client of the world's deployment, as that is now.
pub fn builder(runtime: &SimulatedRuntime) -> Builder {
    let urls = urls(&runtime.executor.world.lock());
    let builder = if urls.len() == 1 { dlock::builder(&urls[0]) } else { dlock::quorum(urls) };
    simulated(builder, runtime)
}

pub fn simulated(builder: Builder, runtime: &SimulatedRuntime) -> Builder {
    let SimulatedRuntime { executor, thread, .. } = runtime.clone();
    let backend = SimulatedBackend { executor, thread };
    builder.prefix(PREFIX).custom_backend(backend).custom_runtime(runtime.clone())
}

fn urls(world: &World) -> Vec<String> {
    let nodes = |hosts: Vec<Host>| {
        hosts.iter().map(|&it| format!("node={}:6379", ip_of(it))).collect::<Vec<_>>().join("&")
    };
    let servers: Vec<_> = world.servers.keys().copied().collect();
    match world.deployment.topology {
        Topology::Plain => vec![format!("redis://{ADDRESS}")],
        Topology::Sentinel => {
            let mut present: Vec<_> = world
                .sentinels
                .iter()
                .filter(|(_, it)| !it.is_retired)
                .map(|(host, _)| *host)
                .collect();
            let first = present.pop().map_or(ip_of(servers[0] + servers.len()), ip_of);
            vec![format!(
                "redis-sentinel://{first}:6379?sentinelServiceName={SERVICE}&{}",
                nodes(present)
            )]
        }
        Topology::Cluster => {
            vec![format!("redis-cluster://{}?{}", ip_of(servers[0]), nodes(servers[1..].into()))]
        }
        Topology::Quorum => {
            let members = servers.into_iter().take(world.deployment.primaries);
            members.map(|it| format!("redis://{}", ip_of(it))).collect()
        }
    }
}

impl Process {
    /// Keeps trying, since a process may start in the middle of a fault.
    async fn connect(&self, plan: &Plan) -> Client {
        let SimulatedRuntime { executor, thread, .. } = self.runtime.clone();
        self.sleep(
            Duration::from_secs(5)
                .mul_f64(1.0 + executor.fork_random().f64())
                .saturating_sub(self.now() - Time(0)),
        )
        .await;
        loop {
            let mut builder = builder(&self.runtime);
            if let Some(lease) = plan.settings.lease {
                builder = builder.lease(lease);
            }
            if let Some(timeout) = plan.settings.timeouts.filter(|_| thread.host != BYSTANDER) {
                builder = builder.connect_timeout(timeout).response_timeout(timeout);
            }
            if let Some(replicas) = plan.settings.replicas {
                builder = builder.replicas(replicas);
            }
            match builder.connect().await {
                Ok(client) => return client,
                Err(error) if error.is_transient() => {}
                Err(error) => {
                    self.record(Record::Failed { at: self.now(), cause: error.to_string() })
                }
            }
            self.sleep(PROBE_EVERY).await;
        }
    }

    /// Returns only if the worker is short-lived, which cancels its tasks and drops its client.
    async fn work(self, client: Client, plan: &Plan) {
        let (runtime, notebook) = (self.runtime.clone(), self.notebook.clone());
        let worker = Worker::new(client, self, plan.slowness);
        let start = |&lock: &Lock| {
            let (task, has_ended) =
                worker.task(lock, runtime.executor.fork_random()).remote_handle();
            runtime.spawn(task.boxed());
            has_ended
        };
        let tasks: Vec<_> = plan.tasks.iter().map(start).collect();
        let until_calm = plan.calm - runtime.executor.now();
        let life = some_millis(&mut runtime.executor.fork_random(), SHORT_LIFE_MS);
        if runtime.thread.host < plan.short_lived && life < until_calm {
            return runtime.executor.sleep(life).await;
        }
        runtime.executor.sleep(until_calm).await;
        worker.finish(&plan.tasks);
        join_all(tasks).await;
        notebook.lock().has_finished[runtime.thread.host] = true;
        // It stays connected, so that a hold that it has leaked is renewed and stays in sight.
        std::future::pending::<()>().await;
    }

    /// Keeps a lock on each primary, and under maintenance takes free ones twice a second.
    async fn stand_by(self, client: Client, plan: &Plan) {
        let names = |role| ["a", "b", "c"].map(|tag| format!("{{{tag}}} {role}"));
        let keep = async |name: String| {
            while self.now() < plan.calm {
                if let Ok(guard) = client.mutex(&name).lock().await {
                    futures::select_biased! {
                        () = guard.lost().fuse() => self.notebook.lock().losses.push(self.now()),
                        () = self.sleep(plan.calm - self.now()).fuse() => {}
                    }
                }
                self.sleep(PROBE_EVERY).await;
            }
        };
        let probe = async {
            for name in names("probes")
                .iter()
                .cycle()
                .enumerate()
                .map(|(number, name)| format!("{name} {number}"))
            {
                let asked_at = self.now();
                if plan.kind != Kind::Maintenance || asked_at >= plan.calm {
                    return;
                }
                let waits = self.notebook.lock().waits.len();
                self.notebook.lock().waits.push((asked_at, plan.calm));
                while client.mutex(&name).lock().await.is_err() {
                    self.sleep(Duration::from_millis(10)).await;
                }
                self.notebook.lock().waits[waits].1 = self.now();
                self.sleep(PROBE_EVERY).await;
            }
        };
        join(join_all(names("keeps").map(keep)), probe).await;
        std::future::pending::<()>().await;
    }
}
