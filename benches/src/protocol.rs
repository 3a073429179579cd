//! What the harness asks of a worker, in any language: a line of JSON in, a line of JSON out.
//!
//! A worker only acts and records. Every check and figure is worked out by the harness, the same
//! way for all of them. On an error a worker prints it and exits; it also exits when its input ends.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

pub const STOCK_KEY: &str = "stock";
/// A user who is denied `WAIT`, so that no replica confirms anything for it.
pub const NO_WAIT_USER: &str = "unconfirmed";

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "kebab-case")]
pub enum Request {
    /// Always first. The reply is `null`.
    Connect(Connect),
    /// The reply is `null` once the tasks run, and then [`Stamps`] for each when the time is up.
    Cycle(Cycle),
    /// The reply is the number of bytes that the locks cost the client, once it holds them all.
    Hold(Hold),
    /// The reply is the number of held locks that the library knows it has lost.
    CountLost,
    /// Adds `size` readers, permit holders or latch waiters, who stay. The reply is `null`.
    Crowd { target: Target, size: usize },
    /// The reply is `null`, once the lock is held.
    Lock { target: Target },
    /// The reply says whether the lock is now held.
    TryLock { target: Target },
    /// Releases the lock last taken. The reply is `null`.
    Unlock,
    /// Closes the clients. The reply is `null`. Only the JVM, kept to stay warm, is asked this.
    Disconnect,
}

/// One task's record, in nanoseconds since the run began: when it asked for the lock, entered and
/// left, turn after turn. A last stamp on its own is a wait that the run's end cut short.
pub type Stamps = Vec<u64>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Connect {
    pub library: Library,
    #[serde(flatten)]
    pub endpoints: Endpoints,
    pub clients: usize,
    /// In place of the library's default lease.
    pub lease_ms: Option<u64>,
    /// In place of a polling library's default pause between tries.
    pub retry_ms: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Endpoints {
    pub topology: Topology,
    /// As dlock takes them: one, or one for each server of a quorum.
    pub urls: Vec<String>,
    /// The data servers, primaries first.
    pub addresses: Vec<SocketAddr>,
    /// The server that has the stock.
    pub store: SocketAddr,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Topology {
    Single,
    Replica,
    Sentinel,
    Cluster,
    Quorum,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Library {
    DlockRedisRs,
    DlockFred,
    /// On redis-rs, as [`NO_WAIT_USER`].
    DlockUnconfirmed,
    Rslock,
    Rlock,
    Redisson,
    /// Redisson, with the semaphore whose permits expire.
    RedissonLeased,
    Rueidislock,
    Redsync,
    RedisPy,
    NodeRedlock,
    /// A `PING` in place of the lock.
    RoundTrip,
    NoLock,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Target {
    pub primitive: Primitive,
    pub name: String,
    /// A semaphore's limit.
    pub permits: u32,
}

impl Target {
    pub fn new(primitive: Primitive, name: impl Into<String>) -> Self {
        Self { primitive, name: name.into(), permits: 1 }
    }

    pub fn child(&self, number: usize) -> Self {
        Self { name: format!("{}:{number}", self.name), ..*self }
    }
}

#[derive(
    Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Primitive {
    Mutex,
    /// A library that has none uses its mutex.
    FairMutex,
    ReadWrite,
    Semaphore,
    /// A turn is one count down.
    Latch,
    /// A lock on two names.
    MultiLock,
    #[value(skip)]
    RedissonLock,
    /// `SET NX PX`, which is the mutex of the libraries that poll.
    #[value(skip)]
    PlainLock,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cycle {
    pub target: Target,
    pub naming: Naming,
    /// For each client. Task `n` uses client `n % clients`.
    pub tasks: usize,
    /// See [`Cycle::writes`].
    pub write_every: Option<usize>,
    pub section: Section,
    pub stock_key: String,
    /// A sleep at the end of the section.
    pub pause_us: u64,
    /// For the Rust libraries: the others always wait for their release.
    pub release: Release,
    pub duration_ms: u64,
}

impl Cycle {
    /// Tasks that lock one name and drop it at once, for a time that is still to be set.
    pub fn new(target: Target, tasks: usize) -> Self {
        Self {
            target,
            naming: Naming::Shared,
            tasks,
            write_every: None,
            section: Section::Empty,
            stock_key: STOCK_KEY.into(),
            pause_us: 0,
            release: Release::Dropped,
            duration_ms: 0,
        }
    }

    /// Whether this turn takes a read-write lock for writing.
    pub fn writes(&self, task: usize, turn: usize) -> bool {
        self.write_every.is_some_and(|period| (task + turn).is_multiple_of(period))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Naming {
    Shared,
    PerTask,
    PerCycle,
}

/// What a task does while it holds the lock.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Section {
    Empty,
    Yield,
    /// `GET` the stock and `SET` it to one less.
    Stock,
    /// The same by dlock's `reading` and `commit`.
    Sale,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Release {
    Dropped,
    Awaited,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hold {
    /// The locks are its children.
    pub target: Target,
    pub locks: usize,
    /// How many are being taken at once.
    pub tasks: usize,
}
