//! The command line of `cargo xtask bench`.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use humantime::parse_duration;

use super::contender::Contender;
use super::plan::Policy;
use super::workload::Workload;
use crate::protocol::{Primitive, Topology};

/// Measure dlock beside other lock libraries
///
/// With nothing selected, runs the criterion comparison of the four cells, then every workload and
/// contender on one server, then a few of each on every other topology, with latency and on one
/// thread. With a selection, runs only that: by default on one server, on loopback, on all cores.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  cargo xtask bench --peers
  cargo xtask bench -w hot -c dlock -r 1
  cargo xtask bench -w stock,relay --topology cluster --latency 1ms --clients 3
  cargo xtask bench -w spread -c dlock -r 1 -s 10 --wrap 'perf record -g -o target/perf.data'")]
pub struct Options {
    /// Add Redisson (needs Java and Maven), and rueidislock and redsync (need Go)
    #[arg(long)]
    pub(crate) peers: bool,
    /// The measured time of one run
    #[arg(short = 's', long = "seconds", value_name = "SECONDS", default_value = "0.8", value_parser = parse_seconds)]
    pub(crate) duration: Duration,
    /// Runs of each contender, taken in turn; hold and scaling run once [default: 3, and 2 in the
    /// smaller parts of the whole matrix]
    #[arg(short, long)]
    pub(crate) repeats: Option<NonZeroUsize>,
    /// The eager peers' mean pause between tries
    #[arg(long, value_name = "MILLISECONDS", default_value = "5")]
    pub(crate) eager_retry_ms: NonZeroU64,
    /// A command to run the Rust workers in, such as a profiler; split at spaces
    #[arg(long, value_name = "COMMAND", default_value = "", hide_default_value = true)]
    pub(crate) wrap: String,
    /// The folder for report.md and the charts [default: target/bench]
    #[arg(short, long, value_name = "FOLDER")]
    pub(crate) output: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) selection: Selection,
    #[command(flatten)]
    pub(crate) sizes: Sizes,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Selection (lists, with commas)")]
pub struct Selection {
    /// What to measure
    #[arg(short, long = "workload", value_name = "WORKLOAD", value_delimiter = ',')]
    pub workloads: Vec<Workload>,
    /// Whom to measure; a Java or Go peer that is named needs no --peers
    #[arg(short, long = "contender", value_name = "CONTENDER", value_delimiter = ',')]
    pub contenders: Vec<Contender>,
    /// The servers
    #[arg(long = "topology", value_name = "TOPOLOGY", value_delimiter = ',')]
    pub topologies: Vec<Topology>,
    /// Time added to each round trip, such as 0,1ms
    #[arg(long = "latency", value_name = "TIME", value_delimiter = ',', value_parser = parse_duration)]
    pub latencies: Vec<Duration>,
    /// The servers' maxmemory-policy, such as noeviction,volatile-lru; their memory never runs out
    #[arg(long = "policy", value_name = "POLICY", value_delimiter = ',')]
    pub policies: Vec<Policy>,
    /// Threads of each worker's runtime; Redisson has no such limit, and sits out 1
    #[arg(long, value_delimiter = ',')]
    pub threads: Vec<NonZeroUsize>,
    /// The primitives of the scaling workload
    #[arg(long = "primitive", value_name = "PRIMITIVE", value_delimiter = ',')]
    pub primitives: Vec<Primitive>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sizes")]
pub struct Sizes {
    /// Clients, in place of the workload's own number (not solo, hold or scaling)
    #[arg(long)]
    pub clients: Option<NonZeroUsize>,
    /// Tasks on each client, in place of the workload's own number (not solo or scaling)
    #[arg(long)]
    pub tasks: Option<NonZeroUsize>,
    /// Bytes in a lock's name, before the number that spread and hold add
    #[arg(long, value_name = "BYTES", default_value_t = 12)]
    pub name_length: usize,
    /// A sleep inside the lock, such as 5ms
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = parse_duration)]
    pub hold_time: Duration,
    /// Have dlock await its release in every workload but solo, as the peers do
    #[arg(long)]
    pub await_release: bool,
    /// Locks in the hold workload
    #[arg(long, default_value = "100000")]
    pub locks: NonZeroUsize,
    /// Every contender's lease in the hold workload
    #[arg(long, value_name = "TIME", default_value = "6s", value_parser = parse_duration)]
    pub lease: Duration,
    /// Holders or waiters in the large case of the scaling workload
    #[arg(long, default_value = "10000")]
    pub crowd: NonZeroUsize,
}

fn parse_seconds(text: &str) -> anyhow::Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    anyhow::ensure!(duration >= Duration::from_millis(10), "a run takes at least 0.01 seconds");
    Ok(duration)
}
