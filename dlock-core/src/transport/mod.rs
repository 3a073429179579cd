//! Carries requests to one server and brings back a reply for each, in bounded time. It decides
//! nothing: it is told where to connect, and hands every reply and message to its caller.

pub(crate) mod batcher;
mod connection;
mod dialer;
mod login;
mod mailbox;
mod pipeline;
mod request;
mod subscriptions;

pub(crate) use self::connection::Connection;
pub(crate) use self::dialer::Dialer;
pub(crate) use self::mailbox::Mailbox;
pub(crate) use self::pipeline::{CallContext, Pipeline, Replies, Reply};
pub(crate) use self::request::{Answers, Batch, Call, Recipient, Request, Route, Work};
pub(crate) use self::subscriptions::{Interest, Subscriptions};
