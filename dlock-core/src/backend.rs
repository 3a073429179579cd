//! What the core needs from a Redis client: a connection to one server, and nothing clever.
//!
//! A backend must not reconnect, re-send, follow redirects or time out. Whether a lock is safe
//! depends on exactly what was sent where and when, so the core does all of that.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

pub use crate::error::replies::{connection_error, no_tls, server_error};
use crate::target::Endpoint;
use crate::{CredentialsProvider, Result, Runtime};

/// How long a connection may be idle before TCP probes it. NAT gateways and load balancers forget
/// a silent one after minutes.
pub const TCP_KEEPALIVE: Duration = Duration::from_secs(30);

/// Opens connections.
pub trait Backend: Send + Sync + 'static {
    /// Connects with RESP3, logs in and selects the database. Is polled on `runtime`.
    fn connect(
        &self,
        endpoint: &Endpoint,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, Result<Box<dyn Connection>>>;

    /// The same, but verifies the server's certificate against `tls_name` in place of the
    /// endpoint's host. A backend that leaves this out verifies the host.
    fn connect_as(
        &self,
        endpoint: &Endpoint,
        tls_name: &str,
        runtime: Arc<dyn Runtime>,
        events: Events,
    ) -> BoxFuture<'static, Result<Box<dyn Connection>>> {
        let _ = tls_name;
        self.connect(endpoint, runtime, events)
    }

    /// The provider in the application's own configuration, for a client whose settings have none.
    /// The core asks it, since connections are also opened on the watchdog's thread.
    fn credentials(&self) -> Option<CredentialsProvider> {
        None
    }
}

/// One open connection. Dropping it closes it.
pub trait Connection: Send + Sync + 'static {
    /// Sends the commands once, in order, with no others between them, and returns a reply for
    /// each. Error replies are values: `Err` means that the connection has failed.
    fn send(&self, commands: &[Command]) -> BoxFuture<'static, Result<Vec<Value>>>;

    /// Is ready once the server has confirmed the subscription.
    fn subscribe(&self, channel: &Channel) -> BoxFuture<'static, Result<()>>;

    /// Ends a subscription.
    fn unsubscribe(&self, channel: &Channel) -> BoxFuture<'static, Result<()>>;
}

/// Where a connection reports what it did not ask for.
pub type Events = Arc<dyn Fn(Event<'_>) + Send + Sync>;

/// Something that happened on a connection.
#[derive(Debug)]
pub enum Event<'a> {
    /// A message arrived on a subscribed channel.
    Message {
        /// The channel's name.
        channel: &'a str,
        /// The message.
        payload: &'a [u8],
    },
    /// The connection has ended.
    Closed,
}

/// A pub/sub channel.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Channel {
    /// Its name.
    pub name: String,
    /// Whether it takes `SSUBSCRIBE` in place of `SUBSCRIBE`.
    pub sharded: bool,
}

/// A command and its arguments.
#[derive(Clone, Debug)]
pub struct Command {
    name: &'static str,
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Command {
    /// A command with no arguments yet.
    pub fn new(name: &'static str) -> Self {
        Self::with_capacity(name, 0, 0)
    }

    pub(crate) fn with_capacity(name: &'static str, arguments: usize, bytes: usize) -> Self {
        Self { name, bytes: Vec::with_capacity(bytes), ends: Vec::with_capacity(arguments) }
    }

    /// Adds an argument.
    pub fn arg(mut self, argument: impl AsRef<[u8]>) -> Self {
        self.push(argument);
        self
    }

    pub(crate) fn number(mut self, number: u64) -> Self {
        self.push_with(|bytes| write_decimal(bytes, number));
        self
    }

    pub(crate) fn push(&mut self, argument: impl AsRef<[u8]>) {
        self.push_with(|bytes| bytes.extend_from_slice(argument.as_ref()));
    }

    pub(crate) fn push_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        write(&mut self.bytes);
        self.ends.push(self.bytes.len());
    }

    /// The command's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The arguments, in order.
    pub fn arguments(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        let mut start = 0;
        self.ends.iter().map(move |&end| &self.bytes[std::mem::replace(&mut start, end)..end])
    }

    /// The length of all arguments together.
    pub fn argument_bytes(&self) -> usize {
        self.bytes.len()
    }
}

pub(crate) fn write_decimal(bytes: &mut Vec<u8>, number: u64) {
    // Writing to a Vec cannot fail.
    let _ = write!(bytes, "{number}");
}

/// A server's reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value {
    /// No value.
    Nil,
    /// An integer.
    Int(i64),
    /// A string or a status.
    Bytes(Vec<u8>),
    /// An array, a set, or a map as alternating keys and values.
    Array(Vec<Value>),
    /// An error reply.
    Error(String),
}

impl Value {
    /// The integer, or the string read as one.
    pub fn as_int(&self) -> Option<i64> {
        match self {
            Self::Int(number) => Some(*number),
            _ => self.as_str()?.parse().ok(),
        }
    }

    /// The string's bytes.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The string, if it is UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        str::from_utf8(self.as_bytes()?).ok()
    }

    /// The array's items.
    pub fn as_array(&self) -> Option<&[Value]> {
        match self {
            Self::Array(items) => Some(items),
            _ => None,
        }
    }

    pub(crate) fn as_count(&self) -> Option<u64> {
        self.as_int()?.try_into().ok()
    }

    /// The text under `name` in a map.
    pub(crate) fn field(&self, name: &str) -> Option<&str> {
        let mut pairs = self.as_array()?.chunks_exact(2);
        pairs.find(|pair| pair[0].as_str() == Some(name))?[1].as_str()
    }

    pub(crate) fn into_result(self) -> Result<Self> {
        match self {
            Self::Error(text) => Err(server_error(&text)),
            value => Ok(value),
        }
    }
}
