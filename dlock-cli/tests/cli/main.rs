//! The real binary against real servers.

mod connecting;
mod cron;
mod daemon;
mod deadlocks;
mod doctor;
mod flock;
mod hosted;
mod inspect;
mod kinds;
mod lifetime;
mod nesting;
mod settings;
mod site;
mod terminal;
mod terms;
mod tickets;
mod unlock;
