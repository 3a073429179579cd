//! Looking at locks and servers from outside.

mod force_unlock;
mod health;
mod list;
mod servers;
mod snapshot;
mod status;

pub use self::force_unlock::ForceUnlock;
pub use self::servers::{ServerFacts, ServerReport, TermReport};
pub(crate) use self::snapshot::{Extent, Role, Snapshot};
pub use self::status::{Access, Participant, Status};
