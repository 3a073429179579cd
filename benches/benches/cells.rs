//! The time of one lock and release, on each backend and runtime.

use std::thread;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, criterion_main};
use dlock::{Backend, Client};
use dlock_benches::{Executor, brief_criterion};
use dlock_testkit::Server;
use futures::future::try_join_all;
use itertools::iproduct;

#[derive(Clone, Copy)]
struct Case {
    title: &'static str,
    tasks: u64,
    names: u64,
    awaits_release: bool,
}

const CASES: [Case; 4] = [
    Case { title: "solo", tasks: 1, names: 1, awaits_release: false },
    Case { title: "solo-awaited", tasks: 1, names: 1, awaits_release: true },
    Case { title: "spread", tasks: 256, names: 256, awaits_release: false },
    Case { title: "one-name", tasks: 16, names: 1, awaits_release: false },
];

fn compare_cells() {
    let mut criterion = brief_criterion(Duration::from_secs(2));
    let server = Server::start().expect("a server starts");
    // This thread blocks in criterion, so tokio needs threads of its own.
    let threads = thread::available_parallelism().map_or(2, |cores| cores.get().max(2));
    for case in CASES {
        let mut group = criterion.benchmark_group(case.title);
        group.sampling_mode(criterion::SamplingMode::Flat);
        for (&backend, executor) in iproduct!(Backend::ALL, [Executor::Tokio, Executor::AsyncStd]) {
            executor.block_on(threads, async {
                let builder = dlock::builder(server.url()).backend(backend);
                let locks = builder.runtime(executor.runtime()).connect().await.expect("connects");
                group.bench_function(BenchmarkId::new(backend.name(), executor), |bencher| {
                    bencher.iter_custom(|cycles| time(&locks, executor, case, cycles));
                });
                locks.shutdown().await;
            });
        }
    }
}

/// Deals the cycles among spawned tasks.
fn time(locks: &Client, executor: Executor, case: Case, cycles: u64) -> Duration {
    let start = Instant::now();
    let tasks = (0..case.tasks).map(|task| {
        let mutex = locks.mutex(format!("{}:{}", case.title, task % case.names));
        executor.spawn(async move {
            for _ in (task..cycles).step_by(case.tasks as usize) {
                let guard = mutex.lock().await?;
                if case.awaits_release {
                    guard.release().await?;
                }
            }
            Ok::<_, dlock::Error>(())
        })
    });
    futures::executor::block_on(try_join_all(tasks)).expect("every cycle succeeds");
    start.elapsed()
}

criterion_main!(compare_cells);
