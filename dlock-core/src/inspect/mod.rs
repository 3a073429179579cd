//! Looking at locks and servers from outside.

mod health;
mod list;
mod servers;
mod status;

pub use self::servers::{ServerFacts, ServerReport, TermReport};
pub use self::status::{Access, Participant, Status};
