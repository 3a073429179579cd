//! Each primitive that the harness has no peer for, at a usual size and at a large one, awaited
//! and blocking.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_std::task::sleep;
use criterion::{BenchmarkId, SamplingMode, criterion_main};
use dlock::blocking::Block;
use dlock::{Client, Guard, MultiLock, Result, Write};
use dlock_benches::brief_criterion;
use dlock_testkit::Server;
use futures::future::{LocalBoxFuture, join_all, pending, select, try_join_all};
use futures::{FutureExt, TryFutureExt};
use itertools::iproduct;

const MINUTE: Duration = Duration::from_secs(60);

/// Takes a fresh name and a size, and gives the time that counts.
type Case = fn(Client, String, usize) -> LocalBoxFuture<'static, Result<Duration>>;

macro_rules! cases {
    ($($case:ident: $sizes:expr,)*) => {
        [$((stringify!($case), $sizes, (|locks, name, size| $case(locks, name, size).boxed_local()) as Case),)*]
    };
}

fn time_features() {
    let mut criterion = brief_criterion(Duration::from_millis(300));
    let runtime = tokio::runtime::Runtime::new().expect("tokio starts");
    let server = Server::start().expect("a server starts");
    let locks = runtime.block_on(dlock::connect(server.url())).expect("it connects");
    let blocking = dlock::blocking::connect(server.url()).expect("it connects");
    let names = AtomicU64::new(0);
    for (title, sizes, case) in cases![
        stampede_on_300_ms_of_work: [100, 1000],
        repeat_of_a_result_in_bytes: [1_000, 1_000_000],
        pool_cycle_with_one_free: [10, 1000],
        join_of_a_second_worker_among_partitions: [12, 1200],
        extension_of_names: [1, 1000],
        forced_unlock_of_permits: [1, 1000],
        raised_limit_for_waiters: [10, 1000],
        permit_given_back_among_holders: [10, 10_000],
        latch_deleted_and_set_again_after_participants: [10, 10_000],
        plain_lock_cycle_of_names: [1, 1000],
        order_with_a_read_and_a_commit_of_bytes: [10, 100_000],
        mixed_multi_lock: [3, 3000],
        election_of_each_candidate: [3, 300],
    ] {
        let mut group = criterion.benchmark_group(title);
        group.sampling_mode(SamplingMode::Flat);
        for (size, is_blocking) in iproduct!(sizes, [false, true]) {
            let run = |_| {
                let name = names.fetch_add(1, Relaxed).to_string();
                let took = match is_blocking {
                    true => case(blocking.clone(), name, size).block(),
                    false => runtime.block_on(case(locks.clone(), name, size)),
                };
                took.expect("it succeeds")
            };
            let id = BenchmarkId::new(if is_blocking { "blocking" } else { "async" }, size);
            group
                .bench_function(id, |bencher| bencher.iter_custom(|runs| (0..runs).map(run).sum()));
        }
    }
}

async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<Duration> {
    let started = Instant::now();
    work.await.map(|_| started.elapsed())
}

async fn stampede_on_300_ms_of_work(
    locks: Client,
    name: String,
    callers: usize,
) -> Result<Duration> {
    let once = locks.once(name, MINUTE).wait(MINUTE);
    let call = |_| once.get_or_run(|_| sleep(Duration::from_millis(300)).map(|()| Ok(1)));
    timed(try_join_all((0..callers).map(call))).await
}

async fn repeat_of_a_result_in_bytes(
    locks: Client,
    name: String,
    bytes: usize,
) -> Result<Duration> {
    let once = locks.once(name, Duration::from_secs(2));
    let call = || once.get_or_run(|_| async move { Ok("x".repeat(bytes)) });
    call().await?;
    timed(call()).await
}

async fn pool_cycle_with_one_free(
    locks: Client,
    name: String,
    resources: usize,
) -> Result<Duration> {
    let _others = locks.multi((1..resources).map(|it| format!("{name}:{it}"))).lock().await?;
    let pool = locks.pool(name, (0..resources).map(|it| it.to_string()));
    timed(async { pool.acquire().await?.release().await }).await
}

async fn join_of_a_second_worker_among_partitions(
    locks: Client,
    name: String,
    count: usize,
) -> Result<Duration> {
    let (partitions, starts) = (locks.partitions(name, count as u32), AtomicUsize::new(0));
    let work = |_, _| {
        starts.fetch_add(1, Relaxed);
        pending()
    };
    let started = async |wanted| {
        while starts.load(Relaxed) < wanted {
            sleep(Duration::from_millis(1)).await;
        }
    };
    let join = async {
        started(count).await;
        let moved =
            select(partitions.run(work).boxed_local(), started(count * 3 / 2).boxed_local());
        timed(moved.map(Ok)).await
    };
    let first = partitions.run(work).map(|ended| ended.map(|()| Duration::MAX));
    select(first.boxed_local(), join.boxed_local()).await.factor_first().0
}

async fn extension_of_names(locks: Client, name: String, names: usize) -> Result<Duration> {
    let guard =
        locks.multi((0..names).map(|it| format!("{name}:{it}"))).lock().max_hold(MINUTE).await?;
    timed(guard.extend(2 * MINUTE)).await
}

async fn forced_unlock_of_permits(locks: Client, name: String, holders: usize) -> Result<Duration> {
    let semaphore = locks.semaphore(name, holders as u32);
    let _stuck = try_join_all((0..holders).map(|_| semaphore.acquire())).await?;
    timed(semaphore.force_unlock()).await
}

async fn raised_limit_for_waiters(locks: Client, name: String, waiters: usize) -> Result<Duration> {
    let semaphore = locks.semaphore(name, 1);
    semaphore.set_limit(0).await?;
    let all = async_std::task::spawn(try_join_all((0..waiters).map(|_| semaphore.acquire())));
    while semaphore.status().await?.waiters.len() < waiters {}
    let woken = semaphore.set_limit(waiters as u32).then(|_| all);
    let took = timed(woken).await;
    semaphore.clear_limit().await.and(took)
}

async fn permit_given_back_among_holders(
    locks: Client,
    name: String,
    holders: usize,
) -> Result<Duration> {
    let semaphore = locks.semaphore(name, holders as u32 + 2);
    let _others = try_join_all((0..holders).map(|_| semaphore.acquire())).await?;
    let mut batch = semaphore.acquire_many(2).await?;
    timed(batch.give_back(1)).await
}

async fn latch_deleted_and_set_again_after_participants(
    locks: Client,
    name: String,
    participants: usize,
) -> Result<Duration> {
    let latch = locks.latch(name).lifetime(MINUTE);
    latch.try_set_count(participants as u32).await?;
    try_join_all((0..participants).map(|_| latch.count_down())).await?;
    timed(latch.delete().and_then(|_| latch.try_set_count(1))).await
}

async fn plain_lock_cycle_of_names(locks: Client, name: String, names: usize) -> Result<Duration> {
    let cycle =
        |number| locks.plain_lock(format!("{name}:{number}")).lock().and_then(Guard::release);
    timed(try_join_all((0..names).map(cycle))).await
}

async fn order_with_a_read_and_a_commit_of_bytes(
    locks: Client,
    name: String,
    bytes: usize,
) -> Result<Duration> {
    let key = format!("value of {bytes} bytes");
    let write = Write::command("SET").key(&key).bytes(vec![0; bytes]);
    let reading = locks.mutex(name).lock().reading(Write::command("GET").key(&key));
    timed(reading.and_then(|(guard, _)| guard.commit(write))).await
}

async fn mixed_multi_lock(locks: Client, name: String, names: usize) -> Result<Duration> {
    let request = |number| match (format!("{name}:{number}"), number % 3) {
        (name, 0) => locks.rwlock(name).read(),
        (name, 1) => locks.rwlock(name).write(),
        (name, _) => locks.semaphore(name, 5).acquire(),
    };
    timed(async { MultiLock::of((0..names).map(request)).lock().await?.release().await }).await
}

async fn election_of_each_candidate(
    locks: Client,
    name: String,
    candidates: usize,
) -> Result<Duration> {
    let election = locks.election(name);
    timed(join_all((0..candidates).map(|_| election.run("candidate", |_| async {}))).map(Ok)).await
}

criterion_main!(time_features);
