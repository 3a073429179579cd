//! The lock types. Each only describes a [`Handle`] and a weight: taking, waiting, renewing and
//! releasing are the same code for all.

mod acquire;
mod attempt;
mod claiming;
mod guard;
mod handle;
mod held;
mod latch;
mod latch_watch;
mod multi;
mod mutex;
pub(crate) mod no_clone;
mod owner;
mod pool;
mod rwlock;
mod semaphore;
mod ticket;
mod timeout;
mod write;

pub use self::acquire::{Acquire, TryAcquire};
pub use self::guard::Guard;
pub(crate) use self::handle::Handle;
pub use self::held::Held;
pub(crate) use self::latch::Reading;
pub use self::latch::{Latch, LatchWait};
pub use self::multi::MultiLock;
pub use self::mutex::Mutex;
pub use self::owner::Owner;
pub use self::pool::Pool;
pub(crate) use self::pool::free_among;
pub use self::rwlock::RwLock;
pub use self::semaphore::Semaphore;
pub use self::write::Write;
