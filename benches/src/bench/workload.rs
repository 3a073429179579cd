//! What is measured.

use super::contender::{Contender, Role};
use super::options::Sizes;
use crate::protocol::{Cycle, Naming, Primitive, Release, Section, Target, Topology};

const WRITE_EVERY: usize = 500;
const PERMITS: u32 = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Workload {
    /// Many tasks, a fresh name each time
    Orders,
    /// As stock, with dlock's read and write travelling with the lock
    Sale,
    /// As sale, with one task
    SaleSolo,
    /// One task locks a fresh name and drops it
    Solo,
    /// One task locks a fresh name and awaits the release
    SoloAwaited,
    /// One task takes one name again and again
    Loop,
    /// Many tasks, a name each
    Spread,
    /// Many tasks on one name, with a yield inside
    Hot,
    /// As hot, with a GET and a SET inside
    Stock,
    /// As hot, with many clients of one task
    Pods,
    /// Many clients on one fair lock
    Relay,
    /// As hot on a read-write lock; one turn in 500 writes
    Reads,
    /// As hot on a semaphore of 8 permits
    Semaphore,
    /// As stock, with dlock on the SET NX PX lock of the libraries that poll
    Plain,
    /// Many locks, held for three leases
    Hold,
    /// Server time for each primitive, with few and with many holders or waiters
    Scaling,
}

/// A number of clients, and what their tasks do.
pub struct Load {
    pub clients: usize,
    pub cycle: Cycle,
}

impl Workload {
    /// Whether it is tasks that lock and release for a time, the same for every contender.
    pub fn cycles(self) -> bool {
        !matches!(self, Self::Hold | Self::Scaling)
    }

    pub fn is_contended(self) -> bool {
        self.cycles()
            && !matches!(
                self,
                Self::Orders
                    | Self::SaleSolo
                    | Self::Solo
                    | Self::SoloAwaited
                    | Self::Loop
                    | Self::Spread
            )
    }

    /// A quorum has no primitive that needs one queue.
    pub fn fits(self, topology: Topology) -> bool {
        // The stock is not in the lock's slot, and a quorum has no fenced writes.
        if matches!(self, Self::Sale | Self::SaleSolo) {
            return !matches!(topology, Topology::Cluster | Topology::Quorum);
        }
        topology != Topology::Quorum
            || !matches!(self, Self::Relay | Self::Reads | Self::Semaphore | Self::Scaling)
    }

    /// The number of clients, and of tasks on each.
    pub fn size(self, sizes: &Sizes) -> (usize, usize) {
        let (clients, tasks) = match self {
            Self::Solo | Self::SoloAwaited | Self::SaleSolo | Self::Loop => return (1, 1),
            Self::Orders => (1, 100),
            Self::Spread | Self::Hold | Self::Scaling => (1, 256),
            Self::Relay | Self::Pods => (16, 1),
            Self::Hot | Self::Sale | Self::Stock | Self::Plain | Self::Reads | Self::Semaphore => {
                (4, 16)
            }
        };
        (sizes.clients.map_or(clients, usize::from), sizes.tasks.map_or(tasks, usize::from))
    }

    fn release(self, contender: Contender, sizes: &Sizes) -> Release {
        let drops = self == Self::Solo
            || (contender.role() == Role::Dlock
                && self != Self::SoloAwaited
                && !sizes.await_release);
        if drops { Release::Dropped } else { Release::Awaited }
    }

    pub fn load(self, contender: Contender, name: String, sizes: &Sizes) -> Load {
        let primitive = match self {
            Self::Relay => Primitive::FairMutex,
            Self::Reads => Primitive::ReadWrite,
            Self::Semaphore => Primitive::Semaphore,
            Self::Plain if contender.role() == Role::Dlock => Primitive::PlainLock,
            _ => Primitive::Mutex,
        };
        let (clients, tasks) = match contender.role() {
            Role::Limit => (1, 1),
            _ => self.size(sizes),
        };
        let cycle = Cycle {
            naming: match self {
                Self::Orders | Self::Solo | Self::SoloAwaited => Naming::PerCycle,
                Self::Spread => Naming::PerTask,
                _ => Naming::Shared,
            },
            write_every: (self == Self::Reads).then_some(WRITE_EVERY),
            section: match self {
                Self::Sale | Self::SaleSolo if contender.role() == Role::Dlock => Section::Sale,
                Self::Sale | Self::SaleSolo | Self::Stock | Self::Plain => Section::Stock,
                _ if self.is_contended() => Section::Yield,
                _ => Section::Empty,
            },
            pause_us: sizes.hold_time.as_micros() as u64,
            release: self.release(contender, sizes),
            ..Cycle::new(Target { primitive, name, permits: PERMITS }, tasks)
        };
        Load { clients, cycle }
    }
}
