//! Faults that strike one request.

use std::{
    io::Write,
    net::{Ipv4Addr, TcpStream},
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::Request;
use crate::{Error, Result, wait::PATIENCE, wait_until};

/// What a [`Rule`] does to the request that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The server never gets the request, unless the test [delivers](Rule::deliver) it late.
    DropRequest(Then),
    /// The server runs the request, and the client never gets the reply.
    DropReply(Then),
    /// The request, and those behind it, reach the server this much later, even if the client has
    /// hung up by then.
    DelayRequest(Duration),
    /// The reply, and those behind it, reach the client this much later.
    DelayReply(Duration),
    /// The server runs the request twice, and the client gets the first reply.
    Repeat,
    /// The server runs the request twice, and the client gets the second reply, as it does when a
    /// client library sends again by itself.
    Resend,
    /// Nothing: the rule only records the request.
    Observe,
}

/// What becomes of a connection that lost a request or a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Then {
    /// It is closed.
    Close,
    /// It stays open, and never carries anything again.
    Silence,
}

/// A fault that is set to strike once. Dropping this handle does not call it off.
#[derive(Clone, Debug, Default)]
pub struct Rule(Arc<OnceLock<Catch>>);

#[derive(Debug)]
struct Catch {
    request: Request,
    login: Vec<Request>,
    server_port: u16,
}

impl Rule {
    pub(super) fn fire(&self, request: &Request, login: &[Request], server_port: u16) {
        self.0.get_or_init(|| Catch {
            request: request.clone(),
            login: login.to_vec(),
            server_port,
        });
    }

    /// Whether a request has matched. The server may not have run it yet.
    pub fn fired(&self) -> bool {
        self.0.get().is_some()
    }

    /// Blocks for at most `limit`, until a request has matched.
    pub fn wait(&self, limit: Duration) -> Result<()> {
        wait_until("a request to match the rule", limit, || Ok(self.fired()))
    }

    /// The request that matched.
    pub fn request(&self) -> Option<&Request> {
        self.0.get().map(|catch| &catch.request)
    }

    /// Sends the request that matched straight to the server, and returns its reply.
    ///
    /// It travels on a new connection, with the client's user, database and protocol. After
    /// [`Fault::DropRequest`] this makes a late request; after any other fault, a late duplicate.
    pub fn deliver(&self) -> Result<redis::Value> {
        let catch = self.0.get().ok_or_else(|| Error::invalid("the rule has not fired"))?;
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, catch.server_port))?;
        server.set_read_timeout(Some(PATIENCE))?;
        let mut parser = redis::Parser::new();
        let mut call = |request: &Request| -> Result<redis::Value> {
            server.write_all(&request.frame)?;
            Ok(parser.parse_value(&server)?)
        };
        for request in &catch.login {
            call(request)?;
        }
        Ok(call(&catch.request)?.extract_error()?)
    }
}
