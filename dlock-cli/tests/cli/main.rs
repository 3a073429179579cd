//! The real binary against real servers.

mod connecting;
mod doctor;
mod flock;
mod hosted;
mod inspect;
mod kinds;
mod lifetime;
mod settings;
mod site;
mod terminal;
mod terms;
