//! One round of work on each primitive.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use dlock::error::Reason;
use dlock::{Acquire, Error, Held, MultiLock, Mutex, OnceStart, Result, TryAcquire, Write};
use futures::FutureExt;

use super::span::Span;
use super::task::{Round, Task};
use crate::clock::Time;
use crate::history::{Origin, Record};
use crate::locks::{COUNTER_KEY, LATCH_COUNT, Lock, PERMITS, SHARED_OUT, SPREAD_NAMES};

const DETACH_FOR: Duration = Duration::from_millis(200);
const ONCE_PERIOD: Duration = Duration::from_millis(200);
/// The server counts a period in whole milliseconds, and on another clock than ours.
const ONCE_SLACK: Duration = Duration::from_millis(10);
const LONGEST_MEMBERSHIP: Duration = Duration::from_secs(3);
const LATCH_ROUND: Duration = Duration::from_millis(700);

/// How many tasks of each worker want this lock.
pub fn tasks_for(lock: Lock) -> usize {
    match lock {
        Lock::HotMutex => 8,
        Lock::SpreadMutex(_) => 3,
        Lock::Rwlock | Lock::Semaphore | Lock::Counter | Lock::FairMutex | Lock::Resource(_) => 2,
        _ => 1,
    }
}

fn ways_into(mutex: &Mutex) -> (Acquire, TryAcquire) {
    (mutex.lock(), mutex.try_lock())
}

impl Task {
    pub async fn round(&mut self) -> Result<Round> {
        let (client, lock) = (self.worker.client.clone(), self.lock);
        let name = lock.name();
        match lock {
            Lock::MultiLeft if !client.is_quorum() && self.one_in(4) => self.take_mixed().await,
            Lock::MultiLeft | Lock::MultiRight if self.random.bool() => {
                let mut locks = [Lock::MultiLeft, Lock::MultiRight];
                self.random.shuffle(&mut locks);
                let multi = match self.random.bool() {
                    true => client.multi(locks.map(Lock::name)),
                    false => MultiLock::of(locks.map(|it| client.mutex(it.name()).lock())),
                };
                self.take_and_hold((multi.lock(), multi.try_lock()), &locks, 1).await
            }
            Lock::HotMutex | Lock::MultiLeft | Lock::MultiRight => {
                self.take_and_hold(ways_into(&client.mutex(name)), &[lock], 1).await
            }
            Lock::SpreadMutex(_) => {
                let lock = Lock::SpreadMutex(self.random.u8(..SPREAD_NAMES));
                self.take_and_hold(ways_into(&client.mutex(lock.name())), &[lock], 1).await
            }
            Lock::FairMutex => {
                self.take_and_hold(ways_into(&client.fair_mutex(name)), &[lock], 1).await
            }
            Lock::Redisson => {
                self.take_and_hold(ways_into(&client.redisson_lock(name)), &[lock], 1).await
            }
            Lock::Plain => {
                self.take_and_hold(ways_into(&client.plain_lock(name)), &[lock], 1).await
            }
            Lock::Forced => self.hold_or_unlock().await,
            Lock::Resource(_) => self.use_a_resource().await,
            Lock::Partition(_) => self.work_on_partitions().await,
            Lock::Semaphore if !self.worker.is_finishing.load(SeqCst) && self.one_in(5) => {
                self.give_back().await
            }
            Lock::Semaphore => {
                let weight = self.random.u8(1..=PERMITS);
                let (semaphore, permits) = (client.semaphore(name, PERMITS.into()), weight.into());
                // A stored limit is never above the handles', since a server that loses data forgets it.
                if self.worker.is_finishing.load(SeqCst) || self.one_in(10) {
                    semaphore.clear_limit().await?;
                } else if self.one_in(10) {
                    let limit = self.random.u8(1..=PERMITS);
                    self.maybe_cancel(semaphore.set_limit(limit.into())).await?;
                }
                let ways = (semaphore.acquire_many(permits), semaphore.try_acquire_many(permits));
                self.take_and_hold(ways, &[lock], weight).await
            }
            Lock::Rwlock if self.one_in(3) => self.write_and_downgrade().await,
            Lock::Rwlock => {
                let rwlock = client.rwlock(name);
                self.take_and_hold((rwlock.read(), rwlock.try_read()), &[lock], 1).await
            }
            Lock::Ticket if self.one_in(3) => self.detach().await,
            Lock::Ticket => self.resume().await,
            Lock::Once if self.one_in(3) => self.share_a_result().await,
            Lock::Once => self.run_once().await,
            Lock::Election if self.random.bool() => self.work_as_leader().await,
            Lock::Election => self.lead().await,
            Lock::Counter if !client.is_quorum() && self.random.bool() => {
                self.read_and_commit().await
            }
            Lock::Counter => self.count().await,
            Lock::Latch => self.meet_at_latch().await,
        }
    }

    async fn take_and_hold(
        &mut self,
        ways: (Acquire, TryAcquire),
        locks: &[Lock],
        weight: u8,
    ) -> Result<Round> {
        let Some((guard, origin)) = self.take(ways).await? else { return Ok(Round::GaveUp) };
        self.hold_all(&guard, locks, (origin, weight), None).await;
        self.let_go(guard).await
    }

    async fn take_mixed(&mut self) -> Result<Round> {
        let (client, locks) = (&self.worker.client, [self.lock, Lock::Rwlock, Lock::Semaphore]);
        let [mutex, rwlock, semaphore] = locks.map(Lock::name);
        let multi = MultiLock::of([
            client.mutex(mutex).lock(),
            client.rwlock(rwlock).read(),
            client.semaphore(semaphore, PERMITS.into()).acquire(),
        ]);
        self.take_and_hold((multi.lock(), multi.try_lock()), &locks, 1).await
    }

    async fn write_and_downgrade(&mut self) -> Result<Round> {
        let rwlock = self.worker.client.rwlock(self.lock.name());
        let Some((guard, origin)) = self.take((rwlock.write(), rwlock.try_write())).await? else {
            return Ok(Round::GaveUp);
        };
        self.hold(&guard, (origin, self.lock.capacity())).await;
        if self.random.bool() {
            return self.let_go(guard).await;
        }
        // The reading counts from before the call, so a writer that slips in is an overlap.
        let since = Some(self.worker.now());
        let Some(guard) = self.maybe_cancel(guard.downgrade()).await? else {
            return Ok(Round::Served);
        };
        self.hold_all(&guard, &[self.lock], (Origin::Downgraded, 1), since).await;
        self.let_go(guard).await
    }

    async fn give_back(&mut self) -> Result<Round> {
        let semaphore = self.worker.client.semaphore(self.lock.name(), PERMITS.into());
        let ways = (semaphore.acquire_many(2), semaphore.try_acquire_many(2));
        let Some((mut guard, origin)) = self.take(ways).await? else { return Ok(Round::GaveUp) };
        self.hold(&guard, (origin, 2)).await;
        let since = Some(self.worker.now());
        self.maybe_cancel(guard.give_back(1)).await?;
        self.hold_all(&guard, &[self.lock], (Origin::Downgraded, 1), since).await;
        self.let_go(guard).await
    }

    async fn hold_or_unlock(&mut self) -> Result<Round> {
        let mutex = self.worker.client.mutex(self.lock.name());
        if self.one_in(3) {
            return self.maybe_cancel(mutex.force_unlock()).await.map(|_| Round::GaveUp);
        }
        let Some((guard, origin)) = self.take(ways_into(&mutex)).await? else {
            return Ok(Round::GaveUp);
        };
        // Or the next holder could begin before this one's end is on record.
        guard.wind_down_on_loss();
        self.hold(&guard, (origin, 1)).await;
        Ok(Round::Served)
    }

    async fn use_a_resource(&mut self) -> Result<Round> {
        let resources = || (0..SHARED_OUT).map(Lock::Resource);
        let pool =
            self.worker.client.pool(format!("{{{}}}", self.lock), resources().map(Lock::name));
        let Some((guard, origin)) = self.take((pool.acquire(), pool.try_acquire())).await? else {
            return Ok(Round::GaveUp);
        };
        let taken: Vec<_> = resources().filter(|it| it.name() == guard.name()).collect();
        self.hold_all(&guard, &taken, (origin, 1), None).await;
        self.let_go(guard).await
    }

    /// It is served if it has worked on any, which its share may not allow until others leave.
    async fn work_on_partitions(&mut self) -> Result<Round> {
        let (worker, mut round) = (self.worker.clone(), Round::GaveUp);
        let partitions = worker.client.partitions(self.lock.name(), SHARED_OUT.into());
        let work = |number: u32, held: Held| {
            round = Round::Served;
            let (worker, lock) = (worker.clone(), Lock::Partition(number as u8));
            async move {
                if let Some(mut span) =
                    Span::begin(&worker, &held, &[lock], (Origin::Granted, 1), None)
                {
                    span.stay(LONGEST_MEMBERSHIP * worker.slowness).await;
                }
            }
        };
        let membership = LONGEST_MEMBERSHIP.mul_f64(self.random.f64()) * worker.slowness;
        futures::select_biased! {
            ended = partitions.run(work).fuse() => ended?,
            () = worker.sleep(membership).fuse() => {}
        }
        Ok(round)
    }

    async fn detach(&mut self) -> Result<Round> {
        let mutex = self.worker.client.mutex(self.lock.name());
        let Some((guard, origin)) = self.take(ways_into(&mutex)).await? else {
            return Ok(Round::GaveUp);
        };
        self.hold(&guard, (origin, 1)).await;
        if let Some(ticket) =
            self.maybe_cancel(guard.detach_for(DETACH_FOR * self.worker.slowness)).await?
        {
            self.worker.environment.post_ticket(ticket);
        }
        Ok(Round::Served)
    }

    /// The ticket stays where it is, so that many try it and only one may succeed.
    async fn resume(&mut self) -> Result<Round> {
        let worker = self.worker.clone();
        if let Some(ticket) = worker.environment.posted_ticket()
            && let Some(guard) = self.maybe_cancel(worker.client.resume(ticket)).await?
        {
            self.hold(&guard, (Origin::Resumed, 1)).await;
            return self.let_go(guard).await;
        }
        Ok(Round::GaveUp)
    }

    async fn run_once(&mut self) -> Result<Round> {
        let period = ONCE_PERIOD * self.worker.slowness;
        let once = self.worker.client.once(self.lock.name(), period);
        let once = if self.random.bool() { once.wait(period) } else { once };
        let Some(OnceStart::Yours(run)) = self.maybe_cancel(once.start()).await? else {
            return Ok(Round::GaveUp);
        };
        let (worker, how) = (self.worker.clone(), (Origin::Granted, 1));
        let Some(mut span) = Span::begin(&worker, &run, &[self.lock], how, None) else {
            return Ok(Round::GaveUp);
        };
        span.stay(self.hold_time()).await;
        let (id, until) = (span.id, self.worker.now() + (period - ONCE_SLACK));
        drop(span);
        if self.one_in(4) {
            self.maybe_cancel(run.give_up()).await?;
        } else if self.maybe_cancel(run.finish()).await?.is_some() {
            worker.record(Record::Remembered { span: id, until });
        }
        Ok(Round::Served)
    }

    /// The result is the span of its run, and until when no other run may begin.
    async fn share_a_result(&mut self) -> Result<Round> {
        let (worker, lock, time) = (self.worker.clone(), self.lock, self.hold_time());
        let period = ONCE_PERIOD * worker.slowness;
        let (once, mut is_ours) = (worker.client.once(lock.name(), period).wait(period), false);
        let work = |held: Held| {
            is_ours = true;
            async move {
                let mut span = Span::begin(&worker, &held, &[lock], (Origin::Granted, 1), None)
                    .ok_or_else(|| Error::Lost(lock.name().into()))?;
                span.stay(time).await;
                Ok((span.id, worker.now() + (period - ONCE_SLACK)))
            }
        };
        match self.maybe_cancel(once.get_or_run(work)).await {
            Ok(Some((span, until))) if is_ours => {
                self.worker.record(Record::Remembered { span, until });
                Ok(Round::Served)
            }
            // The latest run was one that stores nothing.
            Err(error) if error.reason() == Some(Reason::NoResult) => Ok(Round::GaveUp),
            other => other.map(|_| Round::GaveUp),
        }
    }

    async fn work_as_leader(&mut self) -> Result<Round> {
        let (worker, lock, time) = (self.worker.clone(), self.lock, self.hold_time());
        let work = async |held: Held| {
            if let Some(mut span) = Span::begin(&worker, &held, &[lock], (Origin::Granted, 1), None)
            {
                span.stay(time).await;
            }
        };
        let election = worker.client.election(lock.name());
        let led = self.maybe_cancel(election.run("candidate", &work)).await?;
        Ok(led.map_or(Round::GaveUp, |()| Round::Served))
    }

    async fn lead(&mut self) -> Result<Round> {
        let election = self.worker.client.election(self.lock.name());
        let campaign = election.campaign("candidate");
        let Some(term) = self.maybe_cancel(campaign).await? else { return Ok(Round::GaveUp) };
        self.hold(&term, (Origin::Granted, 1)).await;
        self.maybe_cancel(term.resign()).await?;
        Ok(Round::Served)
    }

    /// It writes even if the hold was lost meanwhile: stopping that is the fence's job.
    async fn count(&mut self) -> Result<Round> {
        let worker = self.worker.clone();
        let ways = ways_into(&worker.client.mutex(self.lock.name()));
        let Some((guard, origin)) = self.take(ways).await? else { return Ok(Round::GaveUp) };
        let mut span = Span::begin(&worker, &guard, &[self.lock], (origin, 1), None);
        let value = worker.read_counter(&guard).await? + 1;
        if let Some(span) = &mut span
            && self.random.bool()
        {
            span.stay(self.hold_time()).await;
        }
        let written = self.maybe_cancel(worker.write_counter(&guard, value)).await?;
        drop(span);
        let Some(()) = written else { return Ok(Round::GaveUp) };
        worker.record(Record::Counted { token: guard.token(), value });
        self.let_go(guard).await
    }

    /// A few orders in a row, so that tasks take turns and reads go ahead.
    async fn read_and_commit(&mut self) -> Result<Round> {
        let worker = self.worker.clone();
        let mutex = worker.client.mutex(self.lock.name());
        for _ in 0..self.random.u32(1..5) {
            let reading = mutex.lock().reading(Write::command("GET").key(COUNTER_KEY));
            let Some((guard, read)) = self.maybe_cancel(reading).await? else {
                return Ok(Round::GaveUp);
            };
            let (token, value) = (guard.token(), read.as_int().unwrap_or(0) as u64 + 1);
            drop(Span::begin(&worker, &guard, &[self.lock], (Origin::Granted, 1), None));
            let commit = guard.commit(Write::command("SET").key(COUNTER_KEY).arg(value));
            if self.maybe_cancel(commit).await?.is_some() {
                worker.record(Record::Counted { token, value });
            }
        }
        Ok(Round::Served)
    }

    /// All workers find the same latch by the clock, and count it down at different times.
    async fn meet_at_latch(&mut self) -> Result<Round> {
        let (worker, period) = (self.worker.clone(), LATCH_ROUND * self.worker.slowness);
        let length = period.as_micros() as u64;
        let round = self.worker.now().0 / length + 1;
        worker.sleep(Time(round * length) - self.worker.now()).await;
        let latch = worker.client.latch(format!("{}:{round}", self.lock.name()));
        let latch = latch.lifetime(period * 2);
        latch.try_set_count(LATCH_COUNT as u32).await?;
        self.rest(0..150).await;
        worker.record(Record::CountingDown { round, at: self.worker.now() });
        latch.count_down().await?;
        // Neither a deletion nor a new count may pass for zero.
        if self.one_in(12)
            && self.maybe_cancel(latch.delete()).await?.is_some()
            && self.random.bool()
        {
            latch.try_set_count(LATCH_COUNT as u32).await?;
        }
        if self.maybe_cancel(latch.wait().timeout(period / 2)).await == Ok(Some(())) {
            worker.record(Record::LatchOpened { round, at: self.worker.now() });
        }
        // Workers that have finished no longer come, so nobody is owed an open latch.
        Ok(Round::Served)
    }
}
