use std::{fmt::Display, path::Path};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Binary, Server};
use crate::{Error, Result};

/// How often to try a new port when another program takes ours before the server binds it.
const PORT_RETRIES: usize = 5;

/// The settings of a [`Server`] to start. It can start any number of them.
///
/// ```
/// let server = dlock_testkit::Server::builder().config("maxmemory", "10mb").password("pw").start()?;
/// assert_eq!(server.info("maxmemory")?, "10485760");
/// # Ok::<(), dlock_testkit::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ServerBuilder {
    binary: Option<Binary>,
    pub(crate) password: Option<String>,
    pub(super) is_sentinel: bool,
    pub(super) unix_socket: bool,
    pub(super) own_group: bool,
    lines: Vec<String>,
    #[cfg(feature = "tls")]
    certificates: Option<crate::Certificates>,
}

impl ServerBuilder {
    /// Runs this program, in place of the one from [`Binary::find`].
    pub fn binary(mut self, binary: Binary) -> Self {
        self.binary = Some(binary);
        self
    }

    /// Adds a line to the configuration file. `value` is in that file's syntax, so it may be
    /// several words.
    pub fn config(mut self, key: &str, value: impl Display) -> Self {
        let value = value.to_string();
        self.lines.push(format!("{key} {}", if value.is_empty() { "\"\"" } else { &value }));
        self
    }

    /// Requires a password of the default user. URLs then carry it.
    pub fn password(mut self, password: impl Into<String>) -> Self {
        self.password = Some(password.into());
        self
    }

    /// Makes [`Server::url`] a `redis+unix://` URL. The TCP port stays open.
    pub fn unix_socket(mut self) -> Self {
        self.unix_socket = true;
        self
    }

    /// Runs the server with its port number as its group id, by which a packet filter can tell
    /// the connections that it opens. Only root may do that.
    pub fn own_group(mut self) -> Self {
        self.own_group = true;
        self
    }

    /// Keeps every acknowledged write across a restart, in an append-only file.
    pub fn persistent(self) -> Self {
        self.config("appendonly", "yes").config("appendfsync", "always")
    }

    /// Speaks only TLS on the TCP port, and to other servers. URLs then start with `rediss`.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, certificates: &crate::Certificates) -> Self {
        self.certificates = Some(certificates.clone());
        self.config("tls-ca-cert-file", quoted(certificates.ca.path().display()))
            .config("tls-cert-file", quoted(certificates.server_cert.path().display()))
            .config("tls-key-file", quoted(certificates.server_key.path().display()))
            .config("tls-replication", "yes")
            .config("tls-cluster", "yes")
            .config("tls-auth-clients", "optional")
    }

    /// Like [`tls`](Self::tls), and refuses clients that show no certificate of that authority.
    #[cfg(feature = "tls")]
    pub fn mutual_tls(self, certificates: &crate::Certificates) -> Self {
        self.tls(certificates).config("tls-auth-clients", "yes")
    }

    /// Starts a server, and returns once it answers.
    pub fn start(&self) -> Result<Server> {
        let binary = self.binary.clone().map_or_else(Binary::find, Ok)?;
        for _ in 0..PORT_RETRIES {
            match Server::launch(self, &binary) {
                Err(Error::Exited { log }) if log.contains("Address already in use") => {}
                outcome => return outcome,
            }
        }
        Server::launch(self, &binary)
    }

    /// Settings for a Sentinel that watches such servers: the same program and TLS, and no more.
    pub(crate) fn for_sentinel(&self) -> Self {
        let mut lines = self.lines.clone();
        lines.retain(|line| line.starts_with("tls-"));
        Self { is_sentinel: true, password: None, unix_socket: false, lines, ..self.clone() }
    }

    pub(crate) fn has_tls(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.certificates.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }

    /// `deployment` is the scheme's suffix, such as `-cluster`.
    pub(crate) fn url(&self, deployment: &str, port: u16) -> String {
        let scheme = if self.has_tls() { "rediss" } else { "redis" };
        let credentials = self.escaped_password().map(|password| format!(":{password}@"));
        format!("{scheme}{deployment}://{}127.0.0.1:{port}", credentials.unwrap_or_default())
    }

    pub(super) fn unix_url(&self, socket: &Path) -> String {
        let query = self.escaped_password().map(|password| format!("?pass={password}"));
        format!("redis+unix://{}{}", socket.display(), query.unwrap_or_default())
    }

    fn escaped_password(&self) -> Option<impl Display> {
        Some(utf8_percent_encode(self.password.as_ref()?, NON_ALPHANUMERIC))
    }

    pub(super) fn config_file(
        &self,
        binary: &Binary,
        port: u16,
        directory: &Path,
        socket: &Path,
    ) -> String {
        let mut base = Self::default()
            .config("bind", "127.0.0.1")
            .config("dir", quoted(directory.display()))
            .config("unixsocket", quoted(socket.display()))
            .config("save", "")
            // Replication starts at once, and leaves no snapshot for a restart to find.
            .config("repl-diskless-sync", "yes")
            .config("repl-diskless-sync-delay", 0)
            .config("repl-diskless-load", "swapdb");
        base = match self.has_tls() {
            true => base.config("port", 0).config("tls-port", port),
            false => base.config("port", port),
        };
        if binary.version().major >= 7 {
            base = base.config("enable-debug-command", "local");
        }
        if let Some(password) = &self.password {
            base = base.config("requirepass", quoted(password));
            base = base.config("masterauth", quoted(password));
        }
        // The last line for a setting wins.
        [base.lines, self.lines.clone()].concat().join("\n") + "\n"
    }
}

/// Makes any text one word of a configuration file.
pub(crate) fn quoted(text: impl Display) -> String {
    format!("\"{}\"", text.to_string().as_bytes().escape_ascii())
}
